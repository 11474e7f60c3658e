// Input counts only if the person can have meant it: not doubled, not held, and not ahead of what it would answer.

import { toast } from "./dom.js";

export const GLANCE_MS = 150; // nobody responds to a picture sooner
const SURPRISE_MS = 500; // nor sooner than this to a change that they did not expect
const DOUBLE_CLICK_MS = 400;
const DOUBLE_CLICK_PIXELS = 24;

let subject = null; // what an answer would be about, or null if nothing takes one
let pause = 0; // for how long it must have been on show
let expected = null;
let readyAt = Infinity;
let upsetAt = -Infinity; // the last surprise or refusal
let inputAt = 0; // when the key or the pointer went down, which may be well before the event is handled
let timer;

export const guard = { isReady: false, surprises: 0, redraw: () => {} };

/** Say that the next drawing is the person's own doing, so that it needs only this pause. */
export const expectChange = (ms) => (expected = ms);

/** Say that the page has changed by itself, so that a key on its way was meant for something else. */
export function noteSurprise() {
  guard.surprises += 1;
  upsetAt = performance.now();
}

/** Say what is being drawn: a text that changes with whatever an answer depends on, and whether its picture is there. */
export function present(drawn, isShown) {
  if (drawn !== subject) {
    if (expected === null && subject !== null) noteSurprise();
    pause = expected ?? GLANCE_MS;
    readyAt = Infinity;
  }
  subject = drawn;
  expected = null;
  if (drawn === null || !isShown) {
    pause = Math.max(pause, GLANCE_MS);
    waitUntil(Infinity);
  } else if (readyAt === Infinity) {
    waitUntil(pause ? Math.max(performance.now() + pause, upsetAt + SURPRISE_MS) : inputAt);
  }
}

function waitUntil(time) {
  readyAt = time;
  clearTimeout(timer);
  const left = time - performance.now();
  guard.isReady = left <= 0;
  if (left > 0 && left < Infinity) timer = setTimeout(() => (waitUntil(time), guard.redraw()), left);
}

/** Whether the present key or click may answer. After one that may not, a burst of them would be off by one image. */
export function mayAnswer() {
  if (inputAt >= readyAt) return true;
  upsetAt = inputAt;
  if (readyAt < Infinity) waitUntil(Math.max(readyAt, inputAt + SURPRISE_MS));
  if (subject !== null) toast("That came before the image had been shown, so it was not counted.");
  guard.redraw();
  return false;
}

/** Take no answer for a moment, since the key that has just left a field or pressed a button may come twice. */
export function holdOff() {
  if (readyAt < Infinity) waitUntil(Math.max(readyAt, performance.now() + SURPRISE_MS));
  guard.redraw();
}

/** Whether the present key or click began so long after a change at `time` that it was aimed at the result. */
export const cameWellAfter = (time) => inputAt > time + SURPRISE_MS;

for (const type of ["keydown", "pointerdown"]) {
  addEventListener(type, (event) => (inputAt = event.timeStamp), { capture: true });
}

let lastClick = null;
addEventListener(
  "click",
  (event) => {
    if (!event.detail) inputAt = event.timeStamp; // from the keyboard or a screen reader
    if (!event.detail || event.target.closest("input, select, label, code")) return;
    // Not every browser counts taps in `detail`.
    const isNear = lastClick && Math.hypot(event.x - lastClick.x, event.y - lastClick.y) < DOUBLE_CLICK_PIXELS;
    if (event.detail > 1 || (isNear && event.timeStamp - lastClick.timeStamp < DOUBLE_CLICK_MS)) {
      event.preventDefault();
      event.stopImmediatePropagation();
    }
    lastClick = event;
  },
  { capture: true },
);

addEventListener("click", (event) => event.detail || holdOff());

// A held key repeats only to move, or to type in the field where it went down.
let pressedIn = null;
addEventListener(
  "keydown",
  (event) => {
    if (!event.repeat) return void (pressedIn = event.target);
    const isTyping = event.target === pressedIn && event.target.matches("input") && event.key !== "Enter";
    if (isTyping || /^(Arrow|Page|Tab)/.test(event.key)) return;
    event.preventDefault();
    event.stopImmediatePropagation();
  },
  { capture: true },
);
