// What the page knows, and all that the person can do. The views only read `session`.

import { toast } from "./dom.js";
import { call, inTurn, isIdle, Refusal } from "./server.js";

export const NONE = "(none of these)";
export const SKIPPED = "(skipped)";

export const session = {
  state: null, // the server's latest
  view: "label", // or "review", or "browse" for the images whose answer is `browsed`
  browsed: null,
  items: [],
  currentId: null,
  waiting: false, // for a batch or a list
  failure: "", // why no batch came
  doubts: 0,
  unsaved: new Map(), // by image, the answer that is on its way
  redraw: () => {},
};

export const current = () => session.items.find((item) => item.id === session.currentId);
export const labelOf = (item) => session.unsaved.get(item.id)?.label ?? item.label;
export const classNames = () => session.state.progress.counts.map(([name]) => name);
export const imagesLeft = ({ images, counts, skipped, none_of_these }) =>
  counts.reduce((left, [, count]) => left - count, images - skipped - none_of_these);

let asking = false;
let listing = 0;

function explain(error) {
  if (!(error instanceof Refusal)) throw error;
  toast(error.message);
}

function take(state) {
  session.state = state;
  if (session.view === "label") {
    const hasMore = imagesLeft(state.progress) > 0;
    // A finished batch stays on show while the next is being chosen.
    if (state.batch.length || !hasMore || session.items.some((item) => !item.label)) session.items = state.batch;
    if (!current()) session.currentId = (session.items.find((item) => !labelOf(item)) ?? session.items[0])?.id;
    session.waiting = !state.batch.length && hasMore && !session.failure;
    if (session.waiting && !asking) askForBatch();
  }
  session.redraw();
}

async function askForBatch() {
  asking = true;
  await call("batch", {}).catch((error) => {
    session.failure = error.message;
    session.items = [];
  });
  await inTurn(async () => {
    const state = await call("state");
    asking = false;
    take(state);
  }, { saves: false });
  countDoubts();
}

export async function countDoubts() {
  session.doubts = await call("review").then((reply) => reply.items.length, () => 0);
  session.redraw();
}

export const refresh = () => inTurn(async () => take(await call("state")), { saves: false }).catch(explain);

/** Notice what another tab has done. */
export function poll() {
  if (!isIdle() || document.hidden) return;
  const look = async () => {
    const state = await call("state");
    if (JSON.stringify(state) !== JSON.stringify(session.state)) take(state);
  };
  inTurn(look, { saves: false }).catch(explain);
}

/** Queue a change. If it is refused, say why, and show things as they are. */
function change(send) {
  return inTurn(async () => {
    session.failure = "";
    take(await send().catch((error) => (explain(error), call("state"))));
  });
}

export function answer(label, item = current()) {
  if (!item || (session.view === "label" && session.waiting)) return;
  const source = session.view === "label" ? "answer" : "review";
  // In a list, to skip is to pass on: the image keeps its label.
  if (source === "review" ? label !== SKIPPED : label !== labelOf(item)) {
    const told = { id: crypto.randomUUID(), image: item.id, label, replacing: labelOf(item), source };
    session.unsaved.set(item.id, told);
    change(async () => {
      try {
        const state = await call("answer", told);
        const shown = session.items.find((each) => each.id === item.id) ?? item;
        if (session.view === "review" && !shown.seen) session.doubts = Math.max(0, session.doubts - 1);
        Object.assign(shown, { label, seen: source === "review" });
        return state;
      } finally {
        if (session.unsaved.get(item.id) === told) session.unsaved.delete(item.id);
      }
    });
  }
  if (item.id === session.currentId) moveOn(item);
  session.redraw();
}

function moveOn(from) {
  const place = session.items.indexOf(current());
  const later = session.items.slice(place + 1);
  const next = session.view === "label" ? [...later, ...session.items].find((item) => !labelOf(item)) : later[0];
  session.currentId = (next ?? from).id;
}

export const accept = () => current() && answer(labelOf(current()) ?? current().guesses[0][0]);

export function select(id) {
  session.currentId = id;
  session.redraw();
}

export function move(step) {
  const { items } = session;
  if (items.length) select(items[(items.indexOf(current()) + step + items.length) % items.length].id);
}

export function undo() {
  change(async () => {
    const { last } = session.state;
    if (!last) throw new Refusal("There is nothing to undo.");
    const state = await call("undo", { id: last.id });
    toast(`Took back “${last.label}” for ${last.name}`);
    session.currentId = last.image;
    if (session.view !== "label") show(session.view, session.browsed, last.image);
    return state;
  });
}

export const unskip = () => change(() => call("unskip", {}));
export const removeClass = (name) => change(() => call("remove-class", { name }));

/** `item`, if given, gets the new class as its answer. */
export function addClass(name, item) {
  toast(`Adding “${name}”…`);
  change(async () => {
    const { added, ...state } = await call("add-class", { name });
    toast(`“${added}” is a class now.`);
    if (item) answer(added, item);
    return state;
  });
}

export async function show(view, browsed = null, currentId = null) {
  const turn = ++listing;
  Object.assign(session, { view, browsed, currentId, items: [], waiting: true, failure: "" });
  session.redraw();
  await refresh();
  if (view === "label") return;
  const query = view === "browse" ? `?${new URLSearchParams({ label: browsed })}` : "";
  const items = await call(`review${query}`).then((reply) => reply.items, (error) => (explain(error), []));
  if (turn !== listing) return;
  Object.assign(session, { items, waiting: false }, view === "review" && { doubts: items.length });
  if (!current()) session.currentId = items[0]?.id;
  session.redraw();
}
