// Names reach the page only as text nodes and properties. The server's policy forbids parsing any string as HTML.

export const $ = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/** Replace a list's contents, and leave the keyboard's focus on the button with the same name. */
export function fill(parent, children) {
  const focused = parent.contains(document.activeElement) ? document.activeElement.name : null;
  parent.replaceChildren(...children);
  [...parent.querySelectorAll("button")].find((button) => button.name === focused)?.focus();
}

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

let toastTimer;
export function toast(text) {
  Object.assign($("toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), 2500 + 40 * text.length);
}
