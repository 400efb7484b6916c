// The box that explains a key. It reads the escapes that keys are shown with.

import { NO_ANSWER, ask } from "./ask.js";
import { find, make, pill, show } from "./dom.js";
import { STATES } from "./pools.js";

/**
 * @import { Server, Status } from "./status.js"
 * @typedef {{ key: string, command: string, listener: string }} Question
 * @typedef {{ text: string, path: string[], servers: string[] }} Explanation
 */

const PIECE = /\\x([0-9a-fA-F]{2})|\\u\{(10[0-9a-fA-F]{4}|[0-9a-fA-F]{1,5})\}|\\([nrt\\])|[^]/gu;
/** @type {Record<string, string>} */
const ESCAPED = { n: "\n", r: "\r", t: "\t", "\\": "\\" };
const HAS_SPACE = "A key cannot hold a space. For one that is sent in base64 or the binary protocol, write \\x20.";
const TOO_LONG = "This key is too long. A server takes 250 bytes, or 186 if they must be sent in base64.";

const key = find("key", HTMLInputElement);
const [command, listener] = ["command", "listener"].map((id) => find(id, HTMLSelectElement));

/** @type {Question | undefined} */
let question;
/** @type {Explanation | string | undefined} A string is a refusal, and there is nothing while it is asked for. */
let answer;
/** @type {Map<string, Server["state"]>} */
let states = new Map();
let config = "";

/**
 * Keeps the answer true to the proxy's config and to the states of its servers.
 * @param {Status} status
 */
export function follow(status) {
  const [chosen, names] = [listener.value, new Set(status.listeners.map(({ name }) => name))];
  show("listener", ...Array.from(names, (name) => new Option(name, name)));
  if (names.has(chosen) && listener.value !== chosen) listener.value = chosen;
  states = new Map(status.pools.flatMap((pool) => pool.servers.map((it) => [it.address, it.state])));
  const before = config;
  config = `${status.config.generation} ${status.config.loaded_at}`;
  if (question && (config !== before || answer === NO_ANSWER)) submit({ ...question });
  else draw();
}

/**
 * Fills in the box, and brings the answer into view.
 * @param {string} text
 * @param {string | null} origin The listener to explain it for.
 */
export async function explain(text, origin) {
  key.value = text;
  if (origin) listener.value = origin;
  await submit({ key: text, command: command.value, listener: listener.value });
  find("explanation", Element).scrollIntoView({ block: "nearest" });
}

/** @param {Question} asked */
async function submit(asked) {
  [question, answer] = [asked, asked.key.includes(" ") ? HAS_SPACE : undefined];
  draw();
  if (answer) return;
  const choices = new URLSearchParams({ command: asked.command, listener: asked.listener });
  const reply = await ask(`explain?key=${percentEncode(asked.key)}&${choices}`);
  if (question !== asked) return;
  answer = reply?.ok ? JSON.parse(reply.text) : (reply?.text ?? NO_ANSWER);
  if (typeof answer === "object" && answer.path.some((step) => step.endsWith("(refuses a key of this length)"))) answer = TOO_LONG;
  draw();
}

function draw() {
  key.ariaInvalid = String(answer === HAS_SPACE || answer === TOO_LONG);
  if (!question) return;
  if (answer === undefined) return show("explanation", make("p.quiet", "Asking…"));
  if (typeof answer === "string") return show("explanation", make("p.bad", answer));
  const { servers, text } = answer;
  const [shownKey, ...steps] = text.trimEnd().split("\n");
  const lines = steps.flatMap((step) => {
    const [route, arrow, reached] = step.split(/( -> )(?!.* -> )/);
    const addresses = reached?.split(", ");
    if (!addresses?.every((it) => servers.includes(it))) return ["\n", step];
    return ["\n", route, ...addresses.flatMap((it, index) => [index > 0 ? ", " : arrow, it, ...mark(it)])];
  });
  show("explanation", make("small", `${question.command} on listener ${question.listener}`), make("pre", shownKey, ...lines));
}

/**
 * @param {string} address
 * @returns {(string | Element)[]}
 */
function mark(address) {
  const [tone, words] = STATES[states.get(address) ?? "up"];
  return tone === "good" ? [] : [" ", pill(tone, words)];
}

/**
 * @param {string} text
 * @returns {string}
 */
function percentEncode(text) {
  return text.replace(PIECE, (piece, byte, point, letter) => {
    if (byte) return `%${byte}`;
    const character = point ? String.fromCodePoint(parseInt(point, 16)) : (ESCAPED[letter] ?? piece);
    return Array.from(new TextEncoder().encode(character), (it) => `%${it.toString(16).padStart(2, "0")}`).join("");
  });
}

find("explain", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  explain(key.value, null);
});
