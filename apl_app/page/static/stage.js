// The current image, and the batch or list that it is part of.

import { drawChoices } from "./choices.js";
import { $, fill, make, number, reveal } from "./dom.js";
import { current, labelOf, NONE, select, session, SKIPPED } from "./session.js";
import { proof } from "./server.js";

const address = (item) => `images/${item.id}?proof=${proof}`;
let thumbnails = new Map(); // kept between drawings, so that they do not flicker

/** On a narrow window the page may have scrolled away from the image that the keys answer. */
export const revealPicture = () => $("picture").parentElement.scrollIntoView({ block: "nearest" });

export function drawStage() {
  const item = current();
  $("stage").hidden = $("batch").hidden = !item;
  $("empty").hidden = Boolean(item);
  $("stage").ariaBusy = session.waiting;
  if (!item) return drawEmpty();
  if ($("picture").getAttribute("src") !== address(item)) {
    // Hidden until it has loaded, so that the last image is never taken for this one.
    Object.assign($("picture"), { hidden: true, src: address(item), alt: item.name });
    $("picture").hidden = !$("picture").complete;
    $("no-picture").hidden = true;
    revealPicture();
  }
  $("file").textContent = $("file").title = item.name;
  $("prompt").textContent = prompt(item);
  drawChoices(item);
  drawTiles();
}

function prompt(item) {
  const label = labelOf(item);
  if (session.waiting) return "Learning from your answers…";
  if (!label) return `Is this “${item.guesses[0][0]}”?`;
  if (label === SKIPPED || label === NONE) return label === NONE ? "Marked as none of these" : "Skipped";
  return session.view === "review" && !item.seen ? `Is this really “${label}”?` : `Labelled “${label}”`;
}

function drawTiles() {
  const { items, view } = session;
  const done = items.filter((item) => (view === "label" ? item.label : item.seen)).length;
  const [title, note] = {
    label: ["This batch", `${done} of ${items.length} answered`],
    review: ["Labels that look wrong", `${done} of ${items.length} checked`],
    browse: [session.browsed, "the latest first"],
  }[view];
  $("batch-title").textContent = title;
  $("batch-note").textContent = note;
  const thumbnail = (item) => thumbnails.get(address(item)) ?? make("img", { src: address(item), alt: "", loading: "lazy" });
  thumbnails = new Map(items.map((item) => [address(item), thumbnail(item)]));
  const tiles = items.map(tile);
  fill($("tiles"), tiles);
  reveal($("tiles"), tiles[items.indexOf(current())]);
}

function tile(item) {
  const label = labelOf(item);
  const text = label ?? `${item.guesses[0][0]}?`;
  return make(
    "button",
    { className: `tile ${standing(item)}`, name: item.id, title: `${item.name}: ${text}`, tabIndex: -1,
      ariaCurrent: item.id === session.currentId, onclick: () => select(item.id) },
    thumbnails.get(address(item)),
    make("span", {}, text),
  );
}

function standing(item) {
  if (session.unsaved.has(item.id)) return "unsaved";
  if (!item.label) return "open";
  if (session.view === "review" && !item.seen) return "doubtful";
  return item.label === SKIPPED || item.label === NONE ? "aside" : "saved";
}

function drawEmpty() {
  const { view, waiting, failure, state } = session;
  const { skipped } = state.progress;
  const [title, text] = failure
    ? ["No batch could be chosen", `${failure} Your answers are saved. Press L to try again.`]
    : waiting
      ? [view === "label" ? "Choosing the next batch…" : "Looking through your labels…", ""]
      : {
          label: ["Every image has an answer", skipped ? `You skipped ${number(skipped)}.` : `Now run: ${state.export_command}`],
          review: ["No label looks wrong", "Those that disagree with the rest will be listed here. Press L to go on."],
          browse: [`No image has the answer “${session.browsed}”`, "Press L to go on labelling."],
        }[view];
  $("empty-title").textContent = title;
  $("empty-text").textContent = text;
  $("unskip").hidden = waiting || view !== "label" || !skipped;
}

$("picture").addEventListener("load", () => ($("picture").hidden = false));
$("picture").addEventListener("error", () => {
  $("picture").hidden = true;
  $("picture").removeAttribute("src"); // so that it is tried again at the next drawing
  $("no-picture").hidden = false;
});
