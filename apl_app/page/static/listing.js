// A grid's list of images, the selection in it, and answers for many at once. Its order is fixed when it is opened.

import { number, toast } from "./dom.js";
import { expectChange, GLANCE_MS, mayAnswer, noteSurprise } from "./guard.js";
import { call } from "./server.js";
import { classNames, enter, explain, give, NONE, session, SKIPPED } from "./session.js";

let lastPredicted = null;

/** Open the images that are predicted as a class, or that have it as their answer. */
export function openGrid(view, label = null) {
  label ??= [...classNames(), NONE].find((name) => name === lastPredicted);
  if (view === "predicted") lastPredicted = label;
  const load = async () => {
    const made = await call(`${view}?${new URLSearchParams(label ? { label } : {})}`);
    const listing = {
      ...made,
      items: [], // by place, with gaps where no page has been fetched
      pages: new Map(), // the epoch in which each was asked for
      cursor: 0,
      anchor: null, // where a range begins, with the selection before it
      selected: new Map(), // by place, the label that the image showed when it was selected
      seen: new Set(), // the places whose pictures have been on the screen
      chosen: [], // the classes that were given here, for the number keys of a project with many
      scrollTop: 0,
      movedOn: false, // whether an answer, or else an undo, has moved the cursor since the last drawing
      isRestored: false,
    };
    return { listing, gridLabel: made.label, sizes: made.sizes ?? session.sizes };
  };
  return enter(view, load, { gridLabel: label });
}

/** Go to the next or the previous class that has images in this view. */
export function openNeighbour(step) {
  const { view, gridLabel, sizes, state } = session;
  const rows = (view === "predicted" ? sizes : state.progress.counts).filter(([name, size]) => size || name === gridLabel);
  if (rows.length) openGrid(view, rows.at((rows.findIndex(([name]) => name === gridLabel) + step) % rows.length)[0]);
}

/** Fetch the pages of these places, or their answers again if another tab may have changed them. */
export function fetchPages(first, last) {
  const { listing, epoch } = session;
  for (let page = Math.floor(first / listing.page_size); page * listing.page_size <= last; page++) {
    if (listing.pages.get(page) === epoch) continue;
    listing.pages.set(page, epoch);
    const labelsThen = listing.items.slice(page * listing.page_size, (page + 1) * listing.page_size).map((item) => item.label);
    const unsavedThen = new Set(session.unsaved.keys());
    const take = ({ items }) => {
      items.forEach((item, row) => {
        const known = (listing.items[page * listing.page_size + row] ??= item);
        const isChangedHere = known.label !== labelsThen[row] || unsavedThen.has(item.id) || session.unsaved.has(item.id);
        if (!isChangedHere) known.label = item.label;
      });
      session.redraw();
    };
    call(`page?listing=${listing.id}&number=${page}`).then(take, (error) => {
      // After a restart the server has lost the list, which matters only once more of it is needed.
      if (session.listing !== listing || listing.items[page * listing.page_size]) return;
      explain(error);
      noteSurprise();
      openGrid(session.view, listing.label);
    });
  }
}

/** Whether an image is as the list found it. Only such images join a range, so a range never overrules a correction. */
export const isUntouched = (item) => item.label === (session.view === "predicted" ? null : session.listing.label);

function changed(pause = 0) {
  expectChange(pause);
  session.redraw();
}

function addToSelection(places) {
  const { items, seen, selected } = session.listing;
  const most = session.state.most_at_once;
  let unseen = 0;
  for (const place of places) {
    if (selected.has(place) || (items[place] && !isUntouched(items[place]))) continue;
    if (!seen.has(place)) unseen += 1;
    else if (selected.size < most) selected.set(place, items[place].label);
    else return toast(`At most ${number(most)} images can be answered at once.`);
  }
  if (unseen) toast(`Left out, since they have not been on the screen: ${number(unseen)} of these images.`);
}

export function toggle(place = session.listing.cursor) {
  const { listing } = session;
  if (!listing.selected.delete(place) && listing.seen.has(place)) listing.selected.set(place, listing.items[place].label);
  Object.assign(listing, { cursor: place, anchor: null });
  changed();
}

/** Move the cursor. With `extend`, select from where it was when the range began. */
export function moveCursor(to, extend = false) {
  const { listing } = session;
  const place = Math.max(0, Math.min(to, listing.size - 1));
  listing.anchor = extend ? (listing.anchor ?? { place: listing.cursor, selected: listing.selected }) : null;
  listing.cursor = place;
  if (extend) {
    const from = listing.anchor.place;
    listing.selected = new Map(listing.anchor.selected);
    addToSelection(Array.from({ length: Math.abs(place - from) + 1 }, (_, step) => from + step * Math.sign(place - from)));
  }
  changed();
}

export function selectPlaces(places) {
  const { listing } = session;
  addToSelection(places);
  if (!listing.selected.has(listing.cursor)) listing.cursor = places.find((place) => listing.selected.has(place)) ?? listing.cursor;
  listing.anchor = null;
  changed();
}

export function clearSelection() {
  Object.assign(session.listing, { selected: new Map(), anchor: null });
  changed();
}

/** Answer the selected images, or else the one at the cursor. With no label, confirm those that have no answer yet. */
export function answerSelection(label = null, isNewClass = false) {
  const { listing } = session;
  if (!listing || label === SKIPPED || !mayAnswer()) return;
  const { items, cursor, selected, scrollTop } = listing;
  const targets = [...(selected.size ? selected : [[cursor, items[cursor].label]])];
  const given = label ?? listing.label;
  const changing = targets.filter(([, shown]) => (label ? shown !== label : shown === null));
  const before = changing.map(([place]) => [items[place], items[place].label]);
  const images = new Map(changing.map(([, shown]) => [shown ?? "", []]));
  for (const [place, shown] of changing) {
    images.get(shown ?? "").push(items[place].id);
    items[place].label = given;
  }
  let next = Math.max(...targets.map(([place]) => place)) + 1;
  while (items[next] && !isUntouched(items[next])) next += 1;
  Object.assign(listing, { cursor: next < listing.size ? next : cursor, selected: new Map(), anchor: null, movedOn: true });
  if (!changing.length) return changed(GLANCE_MS);
  if (!listing.chosen.includes(given)) listing.chosen.push(given);
  give({
    path: "answers",
    body: { label: given, images: Object.fromEntries(images) },
    items: before.map(([item]) => item),
    isNewClass,
    restore: () => {
      for (const [item, old] of before) item.label = old;
      Object.assign(listing, { cursor, selected, scrollTop, anchor: null, isRestored: true });
      session.gridLabel = listing.label;
    },
    onSaved: ({ labels, kept }, isLatest) => {
      for (const [item] of before) if (isLatest(item)) item.label = labels[item.id];
      if (kept) toast(`Another tab has answered ${number(kept)} of these images differently. That is kept.`);
    },
    onRefused: () => before.forEach(([item, old]) => item.label === given && (item.label = old)),
  });
}
