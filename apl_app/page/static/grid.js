// The grid of a class's images. Only the rows in and around the window exist as elements.

import { $, fill, make, number, percent, say, update } from "./dom.js";
import { GLANCE_MS } from "./guard.js";
import { fetchPages, isUntouched, moveCursor, openGrid, selectPlaces, toggle } from "./listing.js";
import { imageAddress } from "./server.js";
import { isGrid, NONE, session, SKIPPED } from "./session.js";

const LEAST_CELL = 92;
const CAPTION = 16;
const SPARE_ROWS = 2;
const SHOWN_SHARE = 0.75; // of a cell's height, for it to count as on the screen
const SCROLL_PAUSE_MS = 60;

const grid = $("grid");
const cells = new Map(); // by place
let drawn = { listing: null, cursor: 0 };
let layout = { columns: 1, width: 0, height: 1 };
let isRacing = false; // while the scroll bar is dragged, nothing is fetched for the rows that fly past
let raceTimer;

const topOf = (place) => Math.floor(place / layout.columns) * layout.height;

export function drawGrid() {
  const { listing } = session;
  $("browser").hidden = !isGrid();
  if (!isGrid()) return void (drawn = { listing: null });
  drawHeading();
  grid.hidden = $("grid-tools").hidden = !listing?.size;
  if (!listing?.size) return void (drawn = { listing: null });
  measure(listing);
  if (drawn.listing !== listing) {
    cells.clear();
    $("cells").replaceChildren();
  }
  if (drawn.listing !== listing || listing.isRestored) grid.scrollTop = listing.scrollTop;
  else if (drawn.cursor !== listing.cursor) revealCursor(listing);
  Object.assign(listing, { isRestored: false, movedOn: false, scrollTop: grid.scrollTop });
  drawn = { listing, cursor: listing.cursor };
  drawCells(listing);
}

function drawHeading() {
  const { view, listing, gridLabel, sizes, state } = session;
  const { counts, none_of_these, skipped } = state.progress;
  const answers = [...counts, [NONE, none_of_these], [SKIPPED, skipped]];
  say("grid-title", gridLabel ?? "Predictions");
  const order = view === "predicted" ? "the surest first" : "the latest first";
  say("grid-note", listing ? `${number(listing.size)} image${listing.size === 1 ? "" : "s"}, ${order}` : "");
  update($("to-predicted"), { ariaCurrent: `${view === "predicted"}`, disabled: gridLabel === SKIPPED });
  update($("to-labelled"), { ariaCurrent: `${view === "labelled"}`, disabled: !gridLabel });
  say("labelled-here", number(new Map(answers).get(gridLabel) ?? 0));
  fill($("grid-class"), view === "predicted" ? sizes : answers, ([name, size]) => new Option(`${name} (${number(size)})`, name));
  $("grid-class").value = gridLabel;
  $("clear").disabled = !listing?.selected.size;
}

function measure(listing) {
  const columns = Math.max(4, Math.floor(grid.clientWidth / LEAST_CELL));
  const width = Math.floor(grid.clientWidth / columns);
  const firstShown = Math.round(listing.scrollTop / layout.height) * layout.columns;
  const isResized = drawn.listing === listing && (width !== layout.width || columns !== layout.columns);
  layout = { columns, width, height: width + CAPTION };
  $("cells").style.height = `${topOf(listing.size - 1) + layout.height}px`;
  $("cells").style.setProperty("--side", `${width}px`);
  if (isResized) grid.scrollTop = topOf(firstShown);
}

/** After an answer the next images begin at the top, so that a screenful follows a screenful. */
function revealCursor({ cursor, movedOn }) {
  const top = topOf(cursor);
  const below = top + layout.height - grid.clientHeight;
  if (top < grid.scrollTop) grid.scrollTop = top;
  else if (below > grid.scrollTop) grid.scrollTop = movedOn ? top : below;
}

function drawCells(listing) {
  const { columns, width, height } = layout;
  const first = Math.max(0, Math.floor(grid.scrollTop / height) - SPARE_ROWS) * columns;
  const end = Math.min(listing.size, (Math.ceil((grid.scrollTop + grid.clientHeight) / height) + SPARE_ROWS) * columns);
  for (const [place, cell] of cells) {
    if (place >= first && place < end) continue;
    cell.firstChild.removeAttribute("src"); // which ends its request
    cell.remove();
    cells.delete(place);
  }
  for (let place = first; place < end; place++) {
    if (!cells.has(place)) cells.set(place, $("cells").appendChild(newCell(place, listing.size)));
    cells.get(place).style.translate = `${(place % columns) * width}px ${topOf(place)}px`;
    if (listing.items[place]) drawCell(cells.get(place), place, listing);
  }
  if (isRacing) return;
  fetchPages(first, end - 1);
  fetchPages(listing.cursor, listing.cursor);
}

function newCell(place, size) {
  const onclick = (event) => {
    noteSeen(placesOnScreen());
    if (hasPicture(place)) session.listing.seen.add(place);
    drawn.cursor = place; // a row that is half in view must not move away under the pointer
    if (event.shiftKey) moveCursor(place, true);
    else toggle(place);
  };
  return make(
    "button",
    { className: "cell", role: "option", tabIndex: -1, ariaPosInSet: place + 1, ariaSetSize: size, onclick },
    make("img", { alt: "", fetchPriority: "low", draggable: false }),
    make("span", { className: "verdict" }),
    make("span", { className: "caption" }),
  );
}

function drawCell(cell, place, listing) {
  const item = listing.items[place];
  const [picture, verdict, caption] = cell.children;
  const isOther = item.label !== listing.label && !isUntouched(item);
  const standing = session.unsaved.has(item.id) ? "unsaved" : isUntouched(item) ? "open" : isOther ? "corrected" : "saved";
  update(cell, {
    className: `cell ${standing}`,
    name: item.id,
    title: item.name,
    ariaSelected: `${listing.selected.has(place)}`,
    ariaCurrent: `${place === listing.cursor}`,
  });
  update(verdict, { textContent: isOther ? (item.label ?? "no answer") : "" });
  update(caption, { textContent: item.confidence === null ? "" : item.confidence > 0.99 ? ">99%" : percent(item.confidence) });
  const address = imageAddress(item, true);
  if (!isRacing && picture.getAttribute("src") !== address) picture.src = address;
}

const hasPicture = (place) => cells.get(place)?.firstChild.complete && cells.get(place).firstChild.naturalWidth > 0;

/** The places whose pictures can be seen now, in order. */
function placesOnScreen() {
  if (!drawn.listing || document.hidden) return [];
  const frame = grid.getBoundingClientRect();
  const [top, bottom] = [Math.max(frame.top, 0), Math.min(frame.bottom, innerHeight)];
  const isInView = (place) => {
    const start = frame.top + topOf(place) - grid.scrollTop;
    return Math.min(start + layout.width, bottom) - Math.max(start, top) >= SHOWN_SHARE * layout.width;
  };
  return [...cells.keys()].filter((place) => isInView(place) && hasPicture(place)).sort((a, b) => a - b);
}

const noteSeen = (places) => places.forEach((place) => drawn.listing.seen.add(place));

export function selectScreen() {
  const places = placesOnScreen();
  noteSeen(places);
  if (places.length) selectPlaces(places);
}

export function toggleCursor() {
  noteSeen(placesOnScreen());
  if (drawn.listing) toggle();
}

/** Move the cursor by a key, such as "arrowdown". */
export function steer(key, extend) {
  if (!drawn.listing) return;
  const { cursor, size } = drawn.listing;
  const [row, screen] = [layout.columns, layout.columns * Math.max(1, Math.floor(grid.clientHeight / layout.height))];
  const steps = { arrowleft: -1, arrowright: 1, arrowup: -row, arrowdown: row, pageup: -screen, pagedown: screen, home: -size, end: size };
  const place = Math.max(0, Math.min(cursor + steps[key], size - 1));
  if (extend) {
    // A row that the cursor steps into is shown before any key can answer it. Rows that it jumps over are not.
    noteSeen(placesOnScreen());
    revealCursor({ cursor: place });
    noteSeen(placesOnScreen());
  }
  moveCursor(place, extend);
}

// A picture has been seen once it has stayed on the screen from one look to the next.
let onScreen = [];
setInterval(() => {
  const before = new Set(onScreen);
  const places = placesOnScreen();
  onScreen = places.map((place) => cells.get(place));
  noteSeen(places.filter((place) => before.has(cells.get(place))));
}, GLANCE_MS);

grid.addEventListener("scroll", () => {
  const { listing } = drawn;
  if (!listing) return;
  isRacing = Math.abs(grid.scrollTop - listing.scrollTop) > grid.clientHeight;
  listing.scrollTop = grid.scrollTop;
  clearTimeout(raceTimer);
  if (isRacing) raceTimer = setTimeout(() => ((isRacing = false), drawGrid()), SCROLL_PAUSE_MS);
  drawCells(listing);
});
addEventListener("resize", () => session.state && drawGrid());
$("grid-class").addEventListener("change", (event) => {
  event.target.blur();
  openGrid(session.view, event.target.value);
});
