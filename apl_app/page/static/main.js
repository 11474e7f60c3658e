// Keys and buttons, and the start.

import { chooseByKey, chooseMarked, leaveSearch, setAside } from "./choices.js";
import { $, toast } from "./dom.js";
import { drawEstimate } from "./estimate.js";
import { drawGrid, selectScreen, steer, toggleCursor } from "./grid.js";
import { guard, holdOff } from "./guard.js";
import { answerSelection, clearSelection, openGrid, openNeighbour } from "./listing.js";
import { proposeClass } from "./new-class.js";
import { isGrid, move, NONE, poll, refresh, session, show, SKIPPED, undo, unskip } from "./session.js";
import { drawSidebar } from "./sidebar.js";
import { drawStage, revealPicture } from "./stage.js";

const POLL_MS = 2000;
const TYPING_MS = 700;
const BUTTONS = {
  "to-label": () => show("label"),
  "to-review": () => show("review"),
  "to-predictions": () => openGrid("predicted"),
  "by-class": () => openGrid("predicted"),
  "to-predicted": () => openGrid("predicted", session.gridLabel),
  "to-labelled": () => openGrid("labelled", session.gridLabel),
  "sort-again": () => openGrid(session.view, session.gridLabel),
  "select-screen": selectScreen,
  clear: () => clearSelection(),
  confirm: () => answerSelection(),
  "show-help": () => $("help").showModal(),
  "close-help": () => $("help").close(),
  none: () => setAside(NONE),
  skip: () => setAside(SKIPPED),
  undo,
  unskip,
};
const KEYS = {
  enter: chooseMarked,
  " ": chooseMarked,
  arrowleft: () => move(-1),
  arrowright: () => move(1),
  "/": () => $("search").focus(),
  "?": BUTTONS["show-help"],
  a: () => $("new-class").focus(),
  b: unskip,
  l: BUTTONS["to-label"],
  n: BUTTONS.none,
  p: BUTTONS["to-predictions"],
  r: BUTTONS["to-review"],
  s: BUTTONS.skip,
  z: undo,
};
const GRID_KEYS = { " ": toggleCursor, ",": () => openNeighbour(-1), ".": () => openNeighbour(1) };

// On some keyboards, the digits need Shift.
const digitOf = (event) => event.key.length === 1 && /^(?:Digit|Numpad)(\d)$/.exec(event.code)?.[1];

function actionFor(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey) {
    return !event.altKey && !event.shiftKey && { z: undo, a: isGrid() && selectScreen }[key];
  }
  if (KEYS[key] === chooseMarked && event.target.closest("button")) return null; // it presses that button
  if (isGrid() && /^(arrow|page|home$|end$)/.test(key)) return () => steer(key, event.shiftKey);
  return (isGrid() && GRID_KEYS[key]) || KEYS[key] || (digitOf(event) && (() => chooseByKey(digitOf(event))));
}

let typedAt = -Infinity;
let word = null; // the letters just pressed, which may turn out to begin a name, and how things were before them

function noteLetter({ key, timeStamp, ctrlKey, metaKey }) {
  const letter = key.toLowerCase();
  if (!/^[blnprs]$/.test(letter) || ctrlKey || metaKey) return void (word = null);
  const { view, currentId, given } = session;
  if (!continuesWord(timeStamp) || letter === word.letter) word = { view, currentId, given: new Set(given) };
  Object.assign(word, { letter, at: timeStamp });
}

const continuesWord = (time) => word !== null && time - word.at < TYPING_MS / 2;

function takeBackWord() {
  while (session.given.length && !word.given.has(session.given.at(-1))) undo();
  if (session.view !== word.view && ["label", "review"].includes(word.view)) show(word.view, word.currentId);
}

/** A letter that means nothing, or an A within a word, shows that a name is being typed outside the search. */
function isStrayTyping(event) {
  const isText = (event.key.length === 1 || event.key === "Enter") && event.key !== "/" && !event.ctrlKey && !event.metaKey;
  const isInWord = continuesWord(event.timeStamp);
  const isStray = /^\p{L}$/u.test(event.key) && (!actionFor(event) || (isInWord && /a/i.test(event.key)));
  if (!isText || !(isStray || event.timeStamp - typedAt < TYPING_MS)) return false;
  if (isInWord) takeBackWord();
  word = null;
  typedAt = event.timeStamp;
  toast("To search the classes, press / first.");
  return true;
}

addEventListener("keydown", (event) => {
  if (!session.state || $("help").open || event.defaultPrevented) return;
  if ($("ask").open) return $("ask-options").children[digitOf(event) - 1]?.click();
  if (event.key === "Escape") {
    typedAt = -Infinity;
    word = null;
    if (isGrid() && session.listing && !event.target.closest("input")) clearSelection();
    leaveSearch();
    revealPicture();
    return document.activeElement.blur();
  }
  if (event.target.closest("input, select")) return;
  if (isStrayTyping(event)) return event.preventDefault();
  const action = actionFor(event);
  if (!action) return;
  event.preventDefault();
  noteLetter(event);
  action();
});

$("new-class").addEventListener("keydown", (event) => {
  const name = event.target.value.trim();
  if (event.key !== "Enter" || event.isComposing || !name) return;
  event.preventDefault();
  event.target.value = "";
  event.target.blur();
  revealPicture();
  holdOff();
  proposeClass(name);
});

for (const [id, action] of Object.entries(BUTTONS)) {
  $(id).addEventListener("click", (event) => {
    event.currentTarget.blur(); // so that the next Enter accepts the guess
    if (session.state) action();
  });
}
addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());

session.redraw = guard.redraw = () => {
  document.body.classList.toggle("with-grid", isGrid());
  drawStage();
  drawGrid();
  drawSidebar();
  drawEstimate();
};
await refresh();
setInterval(poll, POLL_MS);
addEventListener("focus", poll);
