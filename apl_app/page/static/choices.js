// The classes on offer for the current image or the selection: those with number keys, or the results of a search.

import { $, bar, fill, make, percent, reveal, toast, update } from "./dom.js";
import { guard } from "./guard.js";
import { answerSelection } from "./listing.js";
import { proposeClass } from "./new-class.js";
import { isSameName, search } from "./search.js";
import { answer, classNames, current, isGrid, NONE, session } from "./session.js";

const KEYS = "1234567890";
const MOST_FOUND = 50;
const MOST_KEYLESS = 4;
let offered = [];
let marked = -1;
let steered = null; // the row that the arrows have marked in a search
let surprisesBefore = 0; // when the search began
let found = { basis: "" };

const query = () => $("search").value.trim();
const give = (label, isNewClass) => (isGrid() ? answerSelection : answer)(label, isNewClass);

/** What Enter answers, if anything. */
function usual(item) {
  if (!isGrid()) return item.label ?? item.guesses[0][0];
  return (!session.listing.selected.size && item?.label) || session.listing.label;
}

/** Each class keeps its key, so that fingers learn them. Only where they began as too many do keys go to the likeliest. */
export function keyedChoices(item) {
  const names = new Set(classNames());
  const { keys } = session.state;
  const likely = isGrid() ? [session.listing.label, ...session.listing.chosen] : [item.label, ...item.guesses.map(([name]) => name)];
  const likeliest = [...new Set(likely)].filter((name) => names.has(name));
  const keyed = (keys.length ? keys : likeliest.slice(0, KEYS.length)).map((name, place) => ({ name, key: KEYS[place] }));
  if (!keys.length) return keyed;
  const keyless = [...names].filter((name) => !keys.includes(name));
  const rest = keyless.length > MOST_KEYLESS ? likeliest.filter((name) => !keys.includes(name)) : keyless;
  return [...keyed.filter(({ name }) => name), ...rest.slice(0, MOST_KEYLESS).map((name) => ({ name }))];
}

export function drawChoices() {
  const item = current();
  if (isGrid() ? !session.listing : !item) return;
  const shares = new Map(isGrid() ? [] : item.guesses);
  if (query()) {
    const basis = JSON.stringify([query(), item?.id, classNames()]);
    if (found.basis !== basis) found = { basis, ...search(query(), classNames(), shares) };
    offered = found.names.slice(0, MOST_FOUND).map((name) => ({ name }));
    if (!offered.some(({ name }) => isSameName(name, query()))) offered.push({ name: query(), isNew: true });
    marked = steered ?? (found.isClear ? 0 : -1);
  } else {
    offered = keyedChoices(item);
    marked = offered.findIndex(({ name }) => name === usual(item));
  }
  const rows = offered.map((choice, place) => ({ ...choice, share: shares.get(choice.name) ?? 0, isMarked: place === marked }));
  if (fill($("choices"), rows, row)) reveal($("choices"), $("choices").children[Math.max(0, marked)]);
  $("search").setAttribute("aria-activedescendant", marked < 0 ? "" : `choice-${marked}`);
  update($("none"), { ariaCurrent: `${!query() && usual(item) === NONE}` });
}

function row({ name, key, isNew, share, isMarked }, place) {
  return make(
    "button",
    { id: `choice-${place}`, className: `choice${isNew ? " new" : ""}`, name, role: "option", tabIndex: -1,
      ariaSelected: isMarked, onclick: () => choose(offered[place]) },
    !query() && make("kbd", { className: key ? "" : "blank" }, key),
    make("span", { className: "name" }, isNew ? `Add the class “${name}”…` : name),
    make("kbd", { className: "enter" }, "Enter"),
    make("span", { className: "share" }, share >= 0.005 ? percent(share) : ""),
    bar(share),
  );
}

function choose(choice) {
  if (!choice) return;
  const since = query() ? surprisesBefore : guard.surprises;
  const giveIfSame = (name) => {
    if (guard.surprises === since) give(name, choice.isNew);
    else toast("The image or its answer changed meanwhile, so that was not counted.");
  };
  leaveSearch();
  if (choice.isNew) proposeClass(choice.name, giveIfSame);
  else giveIfSame(choice.name);
}

// A search stays on show when its field loses the focus. The keys must then do what the list says.
export const chooseByKey = (digit) => choose(offered.find(({ key }) => key === digit));

export function chooseMarked() {
  if (!query()) return isGrid() ? answerSelection() : current() && answer(usual(current()));
  if (marked >= 0) return choose(offered[marked]);
  toast(found.names.length ? "Choose with ↓ and Enter, or type more." : "No class matches. To add one, press ↓ and Enter.");
}

export function setAside(label) {
  leaveSearch();
  give(label);
}

export function leaveSearch() {
  $("search").value = "";
  $("search").blur();
  drawChoices();
}

$("search").addEventListener("focus", () => query() || (surprisesBefore = guard.surprises));

$("search").addEventListener("input", () => {
  steered = null;
  drawChoices();
});

$("search").addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.isComposing || !query() || !(step || event.key === "Enter")) return;
  event.preventDefault();
  if (!step) return chooseMarked();
  steered = Math.max(0, Math.min(marked + step, offered.length - 1));
  drawChoices();
});
