// Names reach the page only as text nodes and properties. The server's policy forbids parsing any string as HTML.

export const $ = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

const drawn = new WeakMap();

/** Draw a list from plain data, unless it shows that already: a button that is replaced loses a click in progress. */
export function fill(parent, data, draw) {
  const text = JSON.stringify(data);
  if (drawn.get(parent) === text) return false;
  drawn.set(parent, text);
  const focused = parent.contains(document.activeElement) ? document.activeElement.name : null;
  parent.replaceChildren(...data.map(draw));
  [...parent.querySelectorAll("button")].find((button) => button.name === focused)?.focus();
  return true;
}

/** Set those properties that differ, which leaves the text that a person has marked, and a screen reader, in peace. */
export function update(element, properties) {
  for (const [name, value] of Object.entries(properties)) if (element[name] !== value) element[name] = value;
  return element;
}

export const say = (id, text) => update($(id), { textContent: text });

export function bar(share) {
  const element = make("span", { className: "bar" });
  element.style.setProperty("--share", share);
  return element;
}

/** Scroll a list to one of its children, without moving the page. */
export function reveal(list, child) {
  if (!child) return;
  const outer = list.getBoundingClientRect();
  const inner = child.getBoundingClientRect();
  const past = (start, end) => Math.min(0, inner[start] - outer[start]) || Math.max(0, inner[end] - outer[end]);
  list.scrollBy(past("left", "right"), past("top", "bottom"));
}

export const number = (value) => value.toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;

let toastTimer;
export function toast(text) {
  Object.assign($("toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), 2500 + 40 * text.length);
}
