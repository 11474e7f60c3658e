// Changes go to the server one at a time, in order, and each is sent again until the server has taken or refused it.

import { $ } from "./dom.js";

const RETRY_MS = 700;
let project = null;
let queue = Promise.resolve();
let queued = 0;
let unsaved = 0;
let trouble = "";

export class Refusal extends Error {}

/** The server's reply. A fault that may pass, such as a stopped server or a full disk, is shown and waited out. */
export async function call(path, body) {
  for (;;) {
    const headers = { "Content-Type": "application/json", ...(project && { "X-Project": project }) };
    const options = body ? { method: "POST", body: JSON.stringify(body), headers } : { headers };
    const response = await fetch(`api/${path}`, options).catch(() => null);
    const reply = await response?.json().catch(() => null);
    if (response && ![410, 503].includes(response.status) && (reply || !response.ok)) {
      showSaving("");
      if (!response.ok) throw new Refusal(reply?.error ?? "The server failed. Its terminal says why.");
      project ??= reply.project;
      return reply;
    }
    showSaving(reply?.error ?? "The server is not answering. Run the same command again, and this tab will carry on.");
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

/** Run `work` after all that was queued before it. */
export function inTurn(work, { saves = true } = {}) {
  queued += 1;
  unsaved += saves;
  showSaving();
  const result = queue.then(work).finally(() => {
    queued -= 1;
    unsaved -= saves;
    showSaving();
  });
  queue = result.catch(() => {});
  return result;
}

export const isIdle = () => queued === 0;

function showSaving(reason = trouble) {
  trouble = reason;
  const [state, text] = !unsaved ? ["saved", "All saved"] : trouble ? ["unsaved", `${unsaved} not saved`] : ["saving", "Saving…"];
  if ($("saving").textContent !== text) Object.assign($("saving"), { className: state, textContent: text });
  if ($("trouble").textContent !== trouble) Object.assign($("trouble"), { textContent: trouble, hidden: !trouble });
}

addEventListener("beforeunload", (event) => unsaved && event.preventDefault());
