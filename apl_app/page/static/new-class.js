// Making a class. The person is asked first wherever they may have meant something else.

import { $, make, toast } from "./dom.js";
import { isSameName, lookAlikes, namesIn } from "./search.js";
import { addClass, classNames } from "./session.js";

const MOST_NAMED = 3;
const quoted = (names) => new Intl.ListFormat("en").format(names.map((name) => `“${name}”`));

/** Add what was typed. With `answerWith`, the question is always put, and that function makes the class. */
export function proposeClass(typed, answerWith = null) {
  const existing = classNames().find((name) => isSameName(name, typed));
  if (existing) return toast(`“${existing}” is a class already.`);
  const parts = namesIn(typed);
  if (!parts.length) return toast("A class needs a name.");
  const alike = [...new Set(parts.flatMap((part) => lookAlikes(part, classNames())))];
  const named = quoted(alike.slice(0, MOST_NAMED)) + (alike.length > MOST_NAMED ? ", among others" : "");
  const note = alike.length ? `You already have ${named}.` : "";
  const add = answerWith ?? addClass;
  if (parts.length > 1) {
    return ask("One class, or several?", note, [
      [`Add ${parts.length} classes: ${quoted(parts)}`, () => parts.forEach((part) => addClass(part))],
      [`Add one class: “${typed}”`, () => add(typed)],
    ]);
  }
  const [name] = parts;
  if (!note && !answerWith) return addClass(name);
  ask("Add a new class?", note, [[`Add “${name}”${answerWith ? ", and answer with it" : ""}`, () => add(name)]]);
}

/** No option has the focus, so that a second Enter chooses none. */
function ask(title, note, options) {
  $("ask-title").textContent = title;
  $("ask-note").textContent = note;
  const button = ([text, action], place) =>
    make("button", { className: "plain", onclick: () => ($("ask").close(), action()) }, make("kbd", {}, `${place + 1}`), text);
  $("ask-options").replaceChildren(...options.map(button));
  $("ask").showModal();
  $("ask-title").focus();
}

$("ask-cancel").addEventListener("click", () => $("ask").close());
