// How good the classifier is: the estimate, its chart, and what they mean for going on.

import { $, fill, number, percent, say } from "./dom.js";
import { imagesLeft, session } from "./session.js";

const WIDE_INTERVAL = 0.25;
const FEW_IMAGES = 20; // whose luck alone makes the interval wide
const LEAST_SPAN = 20; // answers, for a trend
const CLEAR_CHANGE = 2; // points
const MANY = 0.05; // of the images
const PLOT = { left: 34, right: 260, top: 6, bottom: 72 }; // within the viewBox in index.html

export function drawEstimate() {
  const left = imagesLeft(session.state.progress);
  const now = left > 0 ? session.accuracy?.now : null;
  const history = now ? [...session.accuracy.history.filter((each) => each.answers < now.answers), now] : [];
  say("estimate", now ? percent(now.estimate) : "–");
  say("interval", now ? `probably ${percent(now.low)} to ${percent(now.high)}` : "");
  say("estimate-of", left > 0 ? "estimated accuracy on the images without an answer" : "No image is left to predict.");
  say("advice", now ? advice(now, history, left) : left > 0 ? whyNone() : "");
  $("by-class").hidden = !now || session.view === "predicted";
  $("chart").toggleAttribute("hidden", history.length < 2);
  if (history.length > 1) fill($("chart"), [history], chart);
}

const whyNone = () =>
  session.accuracy?.ready_are_answered ? "Every image that is ready has an answer." : "The estimate comes after the first batch.";

function advice(now, history, left) {
  if (now.high - now.low > WIDE_INTERVAL) {
    if (left <= FEW_IMAGES) return "So few images are left that the range stays wide. You could answer them all.";
    return "It is too early to tell. More answers will narrow the range.";
  }
  const earlier = history.findLast(({ answers }) => now.answers - answers >= Math.max(LEAST_SPAN, now.answers / 3));
  if (!earlier) return "A few more batches will show whether it is still improving.";
  const points = Math.round(100 * now.estimate) - Math.round(100 * earlier.estimate);
  const span = `over the last ${number(now.answers - earlier.answers)} answers`;
  if (points >= CLEAR_CHANGE) return `Up ${points} points ${span}, so more answers should still help.`;
  const inBulk = earlier.images - now.images - (now.answers - earlier.answers);
  if (inBulk > MANY * earlier.images) return "You have answered many at once. The estimate is about those left, which may be harder.";
  if (points <= -CLEAR_CHANGE) return `Down ${-points} points ${span}. Go on until it settles, and look at the review.`;
  return `Little change ${span}. If ${percent(now.low)} would do, you can stop.`;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function chart(history) {
  const { left, right, top, bottom } = PLOT;
  const [first, last] = [history[0], history.at(-1)];
  const floor = Math.min(0.9, Math.floor(10 * Math.min(...history.map(({ low }) => low))) / 10);
  const x = ({ answers }) => left + ((right - left) * (answers - first.answers)) / (last.answers - first.answers);
  const y = (share) => bottom - ((bottom - top) * (share - floor)) / (1 - floor);
  const points = (key) => history.map((each) => `${x(each)},${y(each[key])}`);
  const label = (text, across, down, anchor) => svg("text", { x: across, y: down, "text-anchor": anchor }, text);
  return svg(
    "g",
    {},
    svg("title", {}, `From ${percent(first.estimate)} after ${first.answers} answers to ${percent(last.estimate)} after ${last.answers}`),
    ...[floor, (floor + 1) / 2, 1].flatMap((share) => [
      svg("line", { x1: left, x2: right, y1: y(share), y2: y(share) }),
      label(percent(share), left - 5, y(share) + 3.5, "end"),
    ]),
    svg("polygon", { points: [...points("high"), ...points("low").reverse()].join(" ") }),
    svg("polyline", { points: points("estimate").join(" ") }),
    svg("circle", { cx: right, cy: y(last.estimate), r: 3 }),
    label(number(first.answers), left, bottom + 14, "start"),
    label(`${number(last.answers)} answers`, right, bottom + 14, "end"),
  );
}
