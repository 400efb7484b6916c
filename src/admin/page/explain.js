// The box that explains a key. It reads the escapes that keys are shown with.

import { find } from "./dom.js";

const key = find("key", HTMLInputElement);
const output = find("explanation", HTMLPreElement);
const PIECE = /\\x([0-9a-fA-F]{2})|\\u\{(10[0-9a-fA-F]{4}|[0-9a-fA-F]{1,5})\}|\\([nrt\\])|[^]/gu;

/** @type {Record<string, string>} */
const ESCAPED = { n: "\n", r: "\r", t: "\t", "\\": "\\" };

let latest = 0;

find("explain", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  explain(key.value);
});

/**
 * @param {string} text A key, with escapes for the bytes that cannot be typed.
 * @returns {Promise<void>}
 */
export async function explain(text) {
  key.value = text;
  const turn = ++latest;
  const choices = ["command", "listener"].map((id) => [id, find(id, HTMLSelectElement).value]);
  const [ok, answer] = await ask(`explain?key=${percentEncode(text)}&${new URLSearchParams(choices)}`);
  if (turn === latest) {
    output.className = ok ? "" : "bad";
    output.textContent = answer;
  }
}

/**
 * @param {string} url
 * @returns {Promise<[boolean, string]>}
 */
async function ask(url) {
  try {
    const response = await fetch(url);
    return response.ok ? [true, (await response.json()).text] : [false, (await response.text()) || response.statusText];
  } catch {
    return [false, "shuntly does not answer."];
  }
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
