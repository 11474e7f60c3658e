// The classes on offer for the current image: those with number keys, or the results of a search.

import { $, bar, fill, make, reveal } from "./dom.js";
import { accept, addClass, answer, classNames, current, labelOf } from "./session.js";

const KEYS = "1234567890";
const MOST_FOUND = 50;
let offered = [];
let highlighted = 0;

const spaced = (text) => text.toLowerCase().replace(/[_\s]+/g, " ").trim();
const unaccented = (text) => spaced(text.normalize("NFKD").replace(/\p{M}/gu, ""));
const query = () => $("search").value.trim();

/** With few classes each keeps its key, so that fingers learn them. With many, the keys go to the likeliest. */
function keyed(item) {
  const names = classNames();
  if (names.length <= KEYS.length) return names;
  const own = names.includes(labelOf(item)) ? [labelOf(item)] : [];
  return [...new Set([...own, ...item.guesses.map(([name]) => name)])].slice(0, KEYS.length);
}

function found(shares) {
  const typed = unaccented(query());
  const words = typed.split(" ");
  const rank = (name) => {
    const text = unaccented(name);
    if (!words.every((word) => text.includes(word))) return -1;
    const tests = [spaced(name) === spaced(query()), text === typed, text.startsWith(typed), text.includes(` ${typed}`), true];
    return tests.indexOf(true);
  };
  return classNames()
    .map((name) => [name, rank(name), shares.get(name) ?? 0])
    .filter(([, place]) => place >= 0)
    .sort((a, b) => a[1] - b[1] || b[2] - a[2])
    .slice(0, MOST_FOUND)
    .map(([name]) => name);
}

export function drawChoices(item) {
  const shares = new Map(item.guesses);
  const isSearch = query() !== "";
  offered = (isSearch ? found(shares) : keyed(item)).map((name) => ({ name }));
  if (isSearch && !offered.some(({ name }) => spaced(name) === spaced(query()))) offered.push({ name: query(), isNew: true });
  const usual = labelOf(item) ?? item.guesses[0][0];
  const best = isSearch ? Math.min(highlighted, offered.length - 1) : offered.findIndex(({ name }) => name === usual);
  const rows = offered.map(({ name, isNew }, place) => {
    const share = shares.get(name) ?? 0;
    return make(
      "button",
      { id: `choice-${place}`, className: "choice", name, role: "option", title: name, tabIndex: -1,
        ariaSelected: place === best, onclick: () => choose(place) },
      !isSearch && make("kbd", {}, KEYS[place]),
      make("span", { className: "name" }, isNew ? `Add the class “${name}”` : name),
      place === best && make("kbd", { className: "enter" }, "Enter"),
      make("span", { className: "share" }, share >= 0.005 ? `${Math.round(100 * share)}%` : ""),
      bar(share),
    );
  });
  fill($("choices"), rows);
  $("search").setAttribute("aria-activedescendant", rows[best]?.id ?? "");
  reveal($("choices"), rows[best]);
}

function choose(place) {
  const [choice, item] = [offered[place], current()];
  if (!choice || !item) return;
  leaveSearch();
  if (choice.isNew) addClass(choice.name, item);
  else answer(choice.name, item);
}

// A search stays on show when its field loses the focus. The keys must then do what the list says.
export const chooseByKey = (digit) => query() || choose(KEYS.indexOf(digit));
export const chooseMarked = () => (query() ? choose(highlighted) : accept());

export function setAside(label) {
  leaveSearch();
  answer(label);
}

export function leaveSearch() {
  $("search").value = "";
  $("search").blur();
  if (current()) drawChoices(current());
}

$("search").addEventListener("input", () => {
  highlighted = 0;
  drawChoices(current());
});

$("search").addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.isComposing || !query() || !(step || event.key === "Enter")) return;
  event.preventDefault();
  if (!step) return choose(highlighted);
  highlighted = (highlighted + step + offered.length) % offered.length;
  drawChoices(current());
});
