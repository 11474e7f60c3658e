// Keys and buttons, and the start.

import { chooseByKey, chooseMarked, leaveSearch, setAside } from "./choices.js";
import { $ } from "./dom.js";
import { addClass, countDoubts, move, NONE, poll, refresh, session, show, SKIPPED, undo, unskip } from "./session.js";
import { drawSidebar } from "./sidebar.js";
import { drawStage, revealPicture } from "./stage.js";

const POLL_MS = 2000;
const BUTTONS = {
  "to-label": () => show("label"),
  "to-review": () => show("review"),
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
  r: BUTTONS["to-review"],
  s: BUTTONS.skip,
  z: undo,
};

function actionFor(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey) return key === "z" && !event.altKey && !event.shiftKey ? undo : null;
  if (KEYS[key] === chooseMarked && event.target.closest("button")) return null; // it presses that button
  const digit = /^(?:Digit|Numpad)(\d)$/.exec(event.code)?.[1]; // on some keyboards, the digits need Shift
  return KEYS[key] ?? (digit && key.length === 1 && (() => chooseByKey(digit)));
}

addEventListener("keydown", (event) => {
  if (!session.state || $("help").open || event.defaultPrevented) return;
  if (event.key === "Escape") {
    leaveSearch();
    revealPicture();
    return document.activeElement.blur();
  }
  const action = !event.target.closest("input") && actionFor(event);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) action(); // a key held down must not answer unseen images
});

$("new-class").addEventListener("keydown", (event) => {
  const name = event.target.value.trim();
  if (event.key !== "Enter" || event.isComposing || !name) return;
  event.target.value = "";
  event.target.blur();
  revealPicture();
  addClass(name);
});

for (const [id, action] of Object.entries(BUTTONS)) {
  $(id).addEventListener("click", (event) => {
    event.currentTarget.blur(); // so that the next Enter accepts the guess
    if (session.state) action();
  });
}
addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());

session.redraw = () => {
  drawStage();
  drawSidebar();
};
await refresh();
countDoubts();
setInterval(poll, POLL_MS);
addEventListener("focus", poll);
