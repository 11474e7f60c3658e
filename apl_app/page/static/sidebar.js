// The header's buttons, the figures, and the counts by class.

import { $, bar, fill, make, number } from "./dom.js";
import { NONE, removeClass, session, show, SKIPPED } from "./session.js";

const MOST_ROWS = 1000;
let drawnCounts = "";

export function drawSidebar() {
  const { title, export_command, progress, last } = session.state;
  const { counts, guessed, guessed_right, images } = progress;
  document.title = `${title} · apl label`;
  $("title").textContent = title;
  $("export").textContent = export_command;
  $("to-label").ariaCurrent = session.view === "label";
  $("to-review").ariaCurrent = session.view === "review";
  Object.assign($("doubts"), { textContent: session.doubts, hidden: !session.doubts });
  $("undo").disabled = !last && !session.unsaved.size;

  $("labelled").textContent = number(counts.reduce((sum, [, count]) => sum + count, 0));
  $("of-images").textContent = `labelled, of ${number(images)}`;
  $("hit-rate").textContent = guessed ? `${Math.round((100 * guessed_right) / guessed)}%` : "–";
  $("hits").textContent = guessed ? `${number(guessed_right)} of ${number(guessed)} guessed right` : "guessed right";

  const wanted = JSON.stringify([progress, session.browsed]);
  if (wanted !== drawnCounts) drawCounts(progress);
  drawnCounts = wanted;
}

function drawCounts({ counts, none_of_these, skipped }) {
  const ordered = counts.length > 20 ? counts.toSorted((a, b) => b[1] - a[1]) : counts;
  const most = counts.reduce((highest, [, count]) => Math.max(highest, count), 1);
  const rows = ordered.slice(0, MOST_ROWS).map(([name, count]) => row(name, count, count / most, counts.length > 2));
  const rest = counts.length - rows.length;
  fill($("counts"), rest ? [...rows, make("li", { className: "quiet" }, `and ${number(rest)} more`)] : rows);
  const others = [[NONE, none_of_these], [SKIPPED, skipped]].filter(([, count]) => count);
  fill($("other-counts"), others.map(([name, count]) => row(name, count, 0, false)));
}

function row(name, count, share, mayGo) {
  const remove = { className: "remove", name: `remove ${name}`, title: `Remove ${name}`, ariaLabel: `Remove ${name}` };
  return make(
    "li",
    {},
    make(
      "button",
      { className: "count", name: `show ${name}`, title: `Look through ${name}`, disabled: !count,
        ariaCurrent: name === session.browsed, onclick: (event) => (event.currentTarget.blur(), show("browse", name)) },
      bar(share),
      make("span", { className: "name" }, name),
      make("span", { className: "share" }, number(count)),
    ),
    mayGo && !count && make("button", { ...remove, onclick: () => removeClass(name) }, "×"),
  );
}
