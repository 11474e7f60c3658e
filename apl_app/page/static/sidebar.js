// The header's buttons, the progress, and the classes with their labels or their predictions.

import { $, bar, fill, make, number, percent, reveal, say, update } from "./dom.js";
import { cameWellAfter } from "./guard.js";
import { openGrid } from "./listing.js";
import { isGrid, NONE, removeClass, session, SKIPPED } from "./session.js";

const MOST_ROWS = 1000;
let order = { names: "", changedAt: -Infinity };
let revealed = null;

export function drawSidebar() {
  const { view, state, items, loading } = session;
  const { title, export_command, progress, last, embedded, embedding_failure, unreadable } = state;
  document.title = `${title} · apl label`;
  say("title", title);
  say("export", export_command);
  $("to-label").ariaCurrent = view === "label";
  $("to-predictions").ariaCurrent = isGrid();
  $("to-review").ariaCurrent = view === "review";
  const doubts = view === "review" && !loading ? items.filter((item) => !item.seen).length : session.doubts;
  update($("doubts"), { textContent: number(doubts), hidden: !doubts });
  $("undo").disabled = !last && !session.given.length;

  say("labelled", number(progress.counts.reduce((sum, [, count]) => sum + count, 0)));
  say("of-images", `labelled, of ${number(progress.images)}`);
  $("embedding").hidden = embedded >= progress.images;
  update($("embedded"), { max: progress.images, value: embedded });
  const outlook = embedding_failure ?? "The estimate and the predictions cover these, and the rest join as they come.";
  say("embedded-text", `${number(embedded)} of ${number(progress.images)} images are ready. ${outlook}`);
  $("embedding").classList.toggle("failed", Boolean(embedding_failure));
  update($("unreadable"), { textContent: `Unreadable files that are left out: ${number(unreadable)}`, hidden: !unreadable });

  say("counts-title", view === "predicted" ? "Predictions by class" : "Labels by class");
  $("counts-note").hidden = view !== "predicted";
  if (view === "predicted") drawPredicted();
  else drawLabelled(progress);
  const shown = isGrid() ? `${view} ${session.gridLabel} ${loading}` : null;
  if (shown !== revealed) reveal($("counts"), $("counts").querySelector('[aria-current="true"]'));
  revealed = shown;
}

function drawLabelled({ counts, none_of_these, skipped }) {
  const ordered = counts.length > 20 ? counts.toSorted((a, b) => b[1] - a[1]) : counts;
  const most = counts.reduce((highest, [, count]) => Math.max(highest, count), 1);
  drawRows(ordered.map(([name, count]) => ({ name, count, share: count / most, mayGo: !count && counts.length > 2 })));
  const others = [[NONE, none_of_these], [SKIPPED, skipped]].filter(([, count]) => count);
  fill($("other-counts"), others.map(([name, count]) => withPlace({ name, count, share: 0 })), row);
}

function drawPredicted() {
  const estimates = new Map(session.accuracy?.now ? session.accuracy.by_class : []);
  const most = session.sizes.reduce((highest, [, size]) => Math.max(highest, size), 1);
  drawRows(session.sizes.map(([name, count]) => ({ name, count, share: count / most, accuracy: count && estimates.get(name) })));
  fill($("other-counts"), [], row);
}

const withPlace = (data) => ({
  ...data,
  view: session.view === "predicted" ? "predicted" : "labelled",
  isCurrent: isGrid() && data.name === session.gridLabel,
});

function drawRows(all) {
  const kept = all.length > MOST_ROWS ? all.toSorted((a, b) => b.count - a.count).slice(0, MOST_ROWS) : all;
  const rest = all.length - kept.length;
  const names = JSON.stringify(kept.map(({ name }) => name));
  if (names !== order.names) order = { names, changedAt: order.names ? performance.now() : -Infinity };
  const draw = (data) => (data.rest ? make("li", { className: "quiet" }, `and ${number(data.rest)} more`) : row(data));
  fill($("counts"), [...kept.map(withPlace), ...(rest ? [{ rest }] : [])], draw);
}

function row({ name, count, share, mayGo, accuracy, view, isCurrent }) {
  const remove = { className: "remove", name: `remove ${name}`, title: `Remove ${name}`, ariaLabel: `Remove ${name}` };
  return make(
    "li",
    {},
    make(
      "button",
      { className: "count", name: `show ${name}`, title: `Look through ${name}`, disabled: !count, ariaCurrent: isCurrent,
        onclick: (event) => (event.currentTarget.blur(), openGrid(view, name), scrollTo(0, 0)) },
      bar(share),
      make("span", { className: "name" }, name),
      make("span", { className: "share" }, number(count)),
      view === "predicted" && make(
        "span",
        { className: "accuracy" },
        accuracy ? percent(accuracy.estimate) : "–",
        accuracy && make("small", {}, `${Math.round(100 * accuracy.low)}–${Math.round(100 * accuracy.high)}`),
      ),
    ),
    // When a row goes, the next one's × moves under the pointer.
    mayGo && make("button", { ...remove, onclick: () => cameWellAfter(order.changedAt) && removeClass(name) }, "×"),
  );
}
