// Changes go to the server one at a time, in order, and each is sent again until the server has taken or refused it.

import { $ } from "./dom.js";

const RETRY_MS = 700;
let project = null;
let proof = ""; // that this tab has the secret. It is good until the server stops
let queue = Promise.resolve();
let queued = 0;
let unsaved = 0;
let trouble = "";

export const imageAddress = (item, small = false) => `images/${item.id}?proof=${proof}${small ? "&small=1" : ""}`;

export class Refusal extends Error {}

/** The server's reply. A fault that may pass, such as a stopped server or a full disk, is shown and waited out. */
export async function call(path, body) {
  let justSigned = false;
  for (;;) {
    const headers = { "Content-Type": "application/json", "X-Proof": proof, ...(project && { "X-Project": project }) };
    const options = body ? { method: "POST", body: JSON.stringify(body), headers } : { headers };
    const response = await fetch(`api/${path}`, options).catch(() => null);
    const reply = await response?.json().catch(() => null);
    if (response?.status === 401 && reply?.challenge && !justSigned) {
      proof = await sign(reply.challenge);
      justSigned = true;
      continue;
    }
    justSigned = false;
    if (response && ![401, 410, 503].includes(response.status) && (reply || !response.ok)) {
      showSaving("");
      if (!response.ok) throw new Refusal(reply?.error ?? "The server failed. Its terminal says why.");
      project ??= reply.project;
      return reply;
    }
    showSaving(reply?.error ?? "The server is not answering. Run the same command again, and this tab will carry on.");
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

/** The HMAC of a challenge, with the secret in the tab's address. The secret itself is never sent or stored. */
async function sign(challenge) {
  const [secret, message] = [location.hash.slice(1) || "none", challenge].map((text) => new TextEncoder().encode(text));
  const key = await crypto.subtle.importKey("raw", secret, { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
  const bytes = new Uint8Array(await crypto.subtle.sign("HMAC", key, message));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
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
