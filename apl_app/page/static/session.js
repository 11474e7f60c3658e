// What the page knows, and what the person can do one image at a time. The views only read `session`.
//
// A change shows at once, and goes to the server in its turn. The server's batch is adopted only when no change is on
// its way, so a slow reply never moves the image that the keys answer.

import { number, toast } from "./dom.js";
import { expectChange, GLANCE_MS, mayAnswer } from "./guard.js";
import { call, inTurn, isIdle, Refusal } from "./server.js";

export const NONE = "(none of these)";
export const SKIPPED = "(skipped)";
const SETTLE_MS = 1500;

export const session = {
  state: null, // the server's latest
  view: "label", // or "review", or one of the grids: "predicted" and "labelled"
  items: [], // of the batch or the review
  currentId: null,
  listing: null, // of a grid
  gridLabel: null, // its class, which is known before the list
  sizes: [], // how many images were predicted as each class, when the predictions were last sorted
  loading: false, // the review, or a grid's list
  blocking: 0, // changes on their way after which the page cannot know what it will show
  failure: "", // why no batch or list came
  doubts: 0,
  accuracy: null,
  epoch: 0, // goes up when answers have changed in ways that the page did not foresee
  unsaved: new Map(), // by image, the change that is on its way
  given: [], // this tab's answers, each with the means to show things as they were before it
  redraw: () => {},
};

export const isGrid = () => session.view === "predicted" || session.view === "labelled";
export const current = () =>
  isGrid() ? session.listing?.items[session.listing.cursor] : session.items.find((item) => item.id === session.currentId);
export const classNames = () => session.state.progress.counts.map(([name]) => name);
export const imagesLeft = ({ images, counts, skipped, none_of_these }) =>
  counts.reduce((left, [, count]) => left - count, images - skipped - none_of_these);

let changes = 0;
let asking = false;
let viewing = 0;

export function isWaiting() {
  if (session.loading || session.blocking) return true;
  const isAnswered = session.view === "label" && session.items.every((item) => item.label);
  return isAnswered && !session.failure && (changes > 0 || imagesLeft(session.state.progress) > 0);
}

export function explain(error) {
  if (!(error instanceof Refusal)) throw error;
  toast(error.message);
}

function take({ undone, added, labels, kept, ...state }) {
  session.state = state;
  if (session.view === "label" && !changes) {
    const hasMore = imagesLeft(state.progress) > 0;
    // A finished batch stays on show while the next is being chosen.
    if (state.batch.length || !hasMore || session.items.some((item) => !item.label)) session.items = structuredClone(state.batch);
    if (!current()) session.currentId = (session.items.find((item) => !item.label) ?? session.items[0])?.id;
    if (!state.batch.length && hasMore && !session.failure && !asking) askForBatch();
    session.loading = false;
  }
  if (!changes && !asking) keepFiguresCurrent();
  session.redraw();
}

async function askForBatch() {
  asking = true;
  await call("batch", {}).catch((error) => {
    if (session.view === "label" && !changes) Object.assign(session, { failure: error.message, items: [] });
  });
  await inTurn(async () => {
    const state = await call("state");
    asking = false;
    take(state);
  }, { saves: false });
}

let figuresFor = null;
let figuresTimer;
let figures = Promise.resolve();

/** The estimate and the review need a fit. They are fetched for each new batch, and a moment after other answers. */
function keepFiguresCurrent() {
  const { batch, progress, embedded, last } = session.state;
  const inBatch = batch.some((item) => item.id === last?.image) && last.source === "answer";
  const basis = { batch: `${batch.map((item) => item.id)}`, rest: `${classNames()} ${embedded >= progress.images}`, last: last?.id };
  const isNewBatch = basis.batch !== figuresFor?.batch;
  const isDue = isNewBatch || basis.rest !== figuresFor.rest || (basis.last !== figuresFor.last && !inBatch);
  figuresFor = basis;
  if (!isDue) return;
  clearTimeout(figuresTimer);
  const fetchFigures = async () => {
    if (figuresTimer !== mine) return;
    session.accuracy = await call("accuracy").catch(() => null);
    session.redraw();
    session.doubts = await call("review").then((reply) => reply.items.length, () => 0);
    session.redraw();
  };
  const mine = (figuresTimer = setTimeout(() => (figures = figures.then(fetchFigures)), isNewBatch ? 0 : SETTLE_MS));
}

export const refresh = () => inTurn(async () => take(await call("state")), { saves: false }).catch(explain);

/** Notice what another tab has done, and how far the embedding has got. */
export function poll() {
  if (!isIdle() || document.hidden) return;
  const look = async () => {
    const state = await call("state");
    const differs = (key) => JSON.stringify(state[key]) !== JSON.stringify(session.state[key]);
    session.epoch += ["progress", "last", "challenge"].some(differs);
    if (Object.keys(state).some(differs)) take(state);
  };
  inTurn(look, { saves: false }).catch(explain);
}

/** Queue a change of some items. If it is refused, say why, and show things as they are. */
export function change(send, { items = [], blocks = false } = {}) {
  changes += 1;
  session.blocking += blocks;
  if (session.view === "label") session.failure = "";
  for (const item of items) session.unsaved.set(item.id, send);
  inTurn(async () => {
    let state = session.state;
    try {
      state = await send().catch((error) => {
        explain(error);
        session.epoch += 1;
        return call("state");
      });
    } finally {
      changes -= 1;
      session.blocking -= blocks;
      for (const item of items) if (session.unsaved.get(item.id) === send) session.unsaved.delete(item.id);
      take(state);
    }
  });
  session.redraw();
}

/** Send an answer that the page shows already, and let undo take it back. `restore` shows the time before it. */
export function give({ path, body, items, isNewClass, restore, onSaved, onRefused }) {
  const { view, listing, items: list } = session;
  const entry = { id: crypto.randomUUID(), label: body.label, items, place: { view, listing, items: list }, restore };
  session.given.push(entry);
  const send = async () => {
    try {
      if (isNewClass) await call("add-class", { name: body.label, as_one: true });
      const reply = await call(path, { id: entry.id, ...body });
      onSaved?.(reply, (item) => session.unsaved.get(item.id) === send);
      return reply;
    } catch (error) {
      session.given = session.given.filter((each) => each !== entry);
      onRefused?.();
      throw error;
    }
  };
  expectChange(GLANCE_MS);
  change(send, { items });
}

export function answer(label, isNewClass = false) {
  const item = current();
  // A skip labels nothing, and is the only way past an image that cannot be shown.
  if (!item || (label === SKIPPED ? isWaiting() : !mayAnswer())) return;
  const isReview = session.view === "review";
  const before = { label: item.label, seen: item.seen };
  // In the review, to skip is to pass on: the image keeps its label.
  const isChange = isReview ? label !== SKIPPED : label !== item.label;
  if (isChange) Object.assign(item, { label, seen: isReview });
  const later = session.items.slice(session.items.indexOf(item) + 1);
  session.currentId = ((isReview ? later[0] : [...later, ...session.items].find((each) => !each.label)) ?? item).id;
  if (!isChange) return select(session.currentId, GLANCE_MS);
  give({
    path: "answer",
    body: { image: item.id, label, replacing: before.label, source: isReview ? "review" : "answer" },
    items: [item],
    isNewClass,
    restore: () => (session.currentId = Object.assign(item, before).id),
    onRefused: () => session.view === "review" && show("review", item.id),
  });
}

export function select(id, pause = 0) {
  session.currentId = id;
  expectChange(pause);
  session.redraw();
}

export function move(step) {
  const { items } = session;
  if (items.length) select(items[(items.indexOf(current()) + step + items.length) % items.length].id);
}

function sayUndone({ undone }, label, name) {
  if (!undone) return toast("That answer had been changed or taken back already.");
  toast(`Took back “${label}” for ${undone > 1 || !name ? `${number(undone)} image${undone > 1 ? "s" : ""}` : name}`);
}

/** Take back this tab's latest answer, and go back to it at once. After those come the project's earlier answers. */
export function undo() {
  const entry = session.given.pop();
  if (!entry) return change(undoStored, { blocks: true });
  viewing += 1;
  Object.assign(session, entry.place, { loading: false, failure: "" });
  entry.restore();
  expectChange(0);
  const send = async () => {
    const reply = await call("undo", { id: entry.id });
    sayUndone(reply, entry.label, entry.items.length === 1 && entry.items[0].name);
    session.epoch += 1;
    return reply;
  };
  change(send, { items: entry.items });
}

async function undoStored() {
  const { last } = session.state;
  if (!last) throw new Refusal("There is nothing to undo.");
  const reply = await call("undo", { id: last.id });
  sayUndone(reply, last.label, last.name);
  session.epoch += 1;
  if (last.source !== "bulk") show(last.source === "review" ? "review" : "label", last.image);
  return reply;
}

export function unskip() {
  const send = async () => {
    if (!session.state.progress.skipped) throw new Refusal("No image is skipped.");
    const state = await call("unskip", {});
    session.given = session.given.filter((entry) => entry.label !== SKIPPED);
    show("label");
    return state;
  };
  change(send, { blocks: true });
}

export function removeClass(name) {
  change(async () => {
    const state = await call("remove-class", { name });
    toast(`“${name}” is no longer a class.`);
    return state;
  });
}

export function addClass(name) {
  toast(`Adding “${name}”…`);
  change(async () => {
    const reply = await call("add-class", { name, as_one: true });
    toast(`“${reply.added}” is a class now.`);
    return reply;
  });
}

/** Go to a view. `load` fetches what it shows, once the earlier changes are saved, as fields of `session`. */
export async function enter(view, load, fields = {}) {
  const turn = ++viewing;
  Object.assign(session, { view, items: [], listing: null, currentId: null, loading: true, failure: "" }, fields);
  expectChange(GLANCE_MS);
  session.redraw();
  await refresh();
  if (!load || turn !== viewing) return;
  const loaded = await load().catch((error) => ({ failure: error.message }));
  if (turn !== viewing) return;
  Object.assign(session, loaded, { loading: false });
  session.redraw();
}

export function show(view, currentId = null) {
  const loadReview = async () => {
    const { items } = await call("review");
    return { items, currentId: (items.find((item) => item.id === currentId) ?? items[0])?.id };
  };
  return enter(view, view === "review" && loadReview, { currentId });
}
