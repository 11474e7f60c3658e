// The current image, and the batch or review that it is part of.

import { drawChoices, keyedChoices } from "./choices.js";
import { $, make, number, reveal, say, update } from "./dom.js";
import { guard, present } from "./guard.js";
import { imageAddress } from "./server.js";
import { current, isGrid, isWaiting, NONE, select, session, SKIPPED } from "./session.js";

const PRELOADED = 10;
const WAITING_FOR_IMAGES = "Waiting until more images are ready…";
const picture = $("picture");
let preloaded = new Map(); // by address, so that the next picture is there the moment it is wanted
let tiles = new Map(); // by image, kept between drawings, so that they neither flicker nor lose a click
let revealed = null;

/** On a narrow window the page may have scrolled away from the image that the keys answer. */
export const revealPicture = () => isGrid() || picture.parentElement.scrollIntoView({ block: "nearest" });

export function drawStage() {
  const item = current();
  const selected = (isGrid() && session.listing?.selected.size) || 0;
  const isOnShow = isGrid() ? session.listing?.size > 0 : Boolean(item);
  $("stage").hidden = !isOnShow;
  $("batch").hidden = !isOnShow || isGrid();
  $("empty").hidden = isOnShow;
  $("stage").ariaBusy = isWaiting();
  if (!isOnShow) {
    present(null, false);
    return drawEmpty();
  }
  drawPicture(item);
  const subject = selected ? session.listing.id : item && [item.id, item.label];
  const keys = keyedChoices(item).map(({ name, key }) => key && name).filter(Boolean);
  // A new class that takes a free key changes the meaning of none.
  const basis = session.state.keys.length || isGrid() ? subject : [subject, keys];
  present(subject && !isWaiting() ? JSON.stringify(basis) : null, selected > 0 || !picture.hidden);
  const isOutside = selected > 0 && !session.listing.selected.has(session.listing.cursor);
  $("stage").classList.toggle("outside", isOutside);
  say("file", isOutside ? "This image is not selected" : (item?.name ?? ""));
  // The question is put only once an answer to it would count. Till then it takes up its room, so that nothing jumps.
  const question = prompt(item, selected);
  const isPut = guard.isReady || isWaiting();
  say("prompt", isPut ? question : "");
  $("prompt").dataset.coming = isPut ? "" : question;
  $("skip").hidden = isGrid();
  $("confirm").hidden = session.view !== "predicted";
  say("confirm-text", selected ? `Confirm ${number(selected)}` : "Confirm");
  drawChoices();
  if (!isGrid()) drawTiles();
  preload(item);
}

function drawPicture(item) {
  if (!item) {
    picture.hidden = true;
    return picture.removeAttribute("src");
  }
  if (picture.getAttribute("src") === imageAddress(item)) return;
  // Hidden until it has loaded, so that the last image is never taken for this one.
  Object.assign(picture, { src: imageAddress(item), alt: item.name });
  picture.hidden = !(picture.complete && picture.naturalWidth);
  $("no-picture").hidden = true;
  revealPicture();
}

function preload(item) {
  const { items, listing } = session;
  const place = isGrid() ? listing.cursor : items.indexOf(item);
  const near = isGrid() ? listing.items.slice(place, place + 2) : items.slice(Math.max(0, place - PRELOADED), place + PRELOADED);
  const addresses = near.filter(Boolean).map((each) => imageAddress(each));
  preloaded = new Map(addresses.map((src) => [src, preloaded.get(src) ?? make("img", { src })]));
}

function prompt(item, selected) {
  if (session.blocking) return "One moment…";
  if (isWaiting()) return session.state.waits_for_images ? WAITING_FOR_IMAGES : "Learning from your answers…";
  if (!item && !selected) return "";
  const named = (label) => (label === NONE ? "“none of these”" : `“${label}”`);
  if (selected > 1) {
    const count = number(selected);
    return session.view === "predicted" ? `Are all ${count} ${named(session.listing.label)}?` : `Give these ${count} another class`;
  }
  const { label, guesses, seen } = selected ? session.listing.items[[...session.listing.selected.keys()][0]] : item;
  if (!label) return `Is this ${named(isGrid() ? session.listing.label : guesses[0][0])}?`;
  if (label === SKIPPED || label === NONE) return label === NONE ? "Marked as none of these" : "Skipped";
  return session.view === "review" && !seen ? `Is this really “${label}”?` : `Labelled “${label}”`;
}

function drawTiles() {
  const { items, view, currentId } = session;
  const done = items.filter((item) => (view === "label" ? item.label : item.seen) && !session.unsaved.has(item.id)).length;
  say("batch-title", view === "label" ? "This batch" : "Labels that look wrong");
  say("batch-note", `${number(done)} of ${number(items.length)} ${view === "label" ? "answered" : "checked"}`);
  tiles = new Map(items.map((item) => [item.id, drawTile(tiles.get(item.id) ?? newTile(item.id), item)]));
  const wanted = [...tiles.values()];
  const shown = [...$("tiles").children];
  if (wanted.length !== shown.length || wanted.some((tile, place) => tile !== shown[place])) $("tiles").replaceChildren(...wanted);
  if (revealed !== tiles.get(currentId)) reveal($("tiles"), (revealed = tiles.get(currentId)));
}

const newTile = (id) =>
  make("button", { name: id, tabIndex: -1, onclick: () => select(id) }, make("img", { alt: "", loading: "lazy" }), make("span"));

function drawTile(tile, item) {
  const [thumbnail, caption] = tile.children;
  if (thumbnail.getAttribute("src") !== imageAddress(item, true)) thumbnail.src = imageAddress(item, true);
  update(caption, { textContent: item.label ?? `${item.guesses[0][0]}?` });
  return update(tile, { className: `tile ${standing(item)}`, title: item.name, ariaCurrent: `${item.id === session.currentId}` });
}

function standing(item) {
  if (!item.label) return "open";
  if (session.unsaved.has(item.id)) return "unsaved";
  if (session.view === "review" && !item.seen) return "doubtful";
  return item.label === SKIPPED || item.label === NONE ? "aside" : "saved";
}

function drawEmpty() {
  const { view, failure, state, gridLabel } = session;
  const { skipped } = state.progress;
  const choosing = state.waits_for_images ? WAITING_FOR_IMAGES : "Choosing the next batch…";
  const busy = { label: choosing, predicted: "Sorting the predictions…" }[view] ?? "Looking through your labels…";
  const remedy = state.embedding_failure ? "Stop the command and run it again, and then press L." : "Press L to go on.";
  const [title, text] = failure
    ? [view === "label" ? "No batch could be chosen" : "This list could not be made", `${failure} Your answers are saved. ${remedy}`]
    : isWaiting()
      ? [busy, ""]
      : {
          label: ["Every image has an answer", skipped ? `You skipped ${number(skipped)}.` : `Now run: ${state.export_command}`],
          review: ["No label looks wrong", "Those that disagree with the rest will be listed here. Press L to go on."],
          predicted: [`No image without an answer is predicted as “${gridLabel}”`, "Choose another class, or press L to go on labelling."],
          labelled: [`No image has the answer “${gridLabel}”`, "Choose another class, or press L to go on labelling."],
        }[view];
  say("empty-title", title);
  say("empty-text", text);
  $("unskip").hidden = isWaiting() || view !== "label" || !skipped;
}

picture.addEventListener("load", () => {
  if (!picture.hidden || !picture.complete) return;
  picture.hidden = false;
  session.redraw();
});
picture.addEventListener("error", () => {
  picture.hidden = true;
  picture.removeAttribute("src"); // so that it is tried again at the next drawing
  $("no-picture").hidden = false;
});
