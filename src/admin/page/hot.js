// The hottest keys. The list keeps its order while it is being pointed at, so that a click lands.

import { bar, find, having, make, show } from "./dom.js";
import { explain } from "./explain.js";
import { count } from "./format.js";

/** @import { HotKey, Status } from "./status.js" */

const list = find("hot-keys", HTMLElement);
/** @type {HotKey[]} */
let shown = [];
/** Not `:hover`, which on a touch screen outlasts the touch. */
let isPointedAt = false;

/** @param {Status} status */
export function drawHotKeys({ hot_keys: keys, listeners }) {
  const isHeld = shown.length > 0 && (isPointedAt || list.querySelector(":focus-visible") !== null);
  const latest = (/** @type {HotKey} */ it) => keys?.find(({ key }) => key === it.key) ?? { ...it, requests_per_second: 0 };
  shown = isHeld ? shown.map(latest) : (keys ?? []);
  show("hot-hint", isHeld ? "requests a second; the order is held" : "requests a second, from a sample");
  if (!keys) return show("hot-keys", make("p.quiet", "Switched off by ", make("code", "hot_keys = false"), "."));
  if (shown.length === 0) return show("hot-keys", make("p.quiet", "No key stands out."));
  const most = Math.max(...shown.map((it) => it.requests_per_second));
  const rows = shown.map(({ key, masked, listener, requests_per_second: rate }, index) => {
    const name = masked ? make("code", key) : having(make("button.key", key), { type: "button", value: index });
    const origin = listeners.length > 1 && listener && make("small", listener);
    return make("div.row", make("span", name, " ", origin), bar(rate / most), make("span", count(rate || null)));
  });
  show("hot-keys", ...rows, shown.some((it) => it.masked) && make("p.quiet", "To explain a masked key, type the real one."));
}

list.addEventListener("pointerenter", () => (isPointedAt = true));
list.addEventListener("pointerleave", () => (isPointedAt = false));
list.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  const { key, listener } = shown[Number(target.value)];
  explain(key.replaceAll(" ", "\\x20"), listener);
});
