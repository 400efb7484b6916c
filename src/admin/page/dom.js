// Builds and updates elements. Strings only ever become text nodes, so a key cannot be markup.

/** @typedef {Node | string | false | null | undefined} Child */

const SVG_TAGS = ["svg", "path", "line", "circle", "text"];

/**
 * @param {string} selector A tag and its classes, as in `span.pill.good`.
 * @param {...Child} children Those that are empty, false or null are left out.
 * @returns {Element}
 */
export function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.flatMap((child) => child || []));
  return element;
}

/**
 * @param {Element} element
 * @param {Record<string, string | number>} attributes
 * @returns {Element}
 */
export function having(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, String(value));
  }
  return element;
}

/**
 * @param {string} tone
 * @param {string} text
 * @returns {Element}
 */
export function pill(tone, text) {
  return make(`span.pill.${tone}`, text);
}

/**
 * @param {number} share From 0 to 1.
 * @returns {Element}
 */
export function bar(share) {
  const element = document.createElement("div");
  element.className = "bar";
  element.style.setProperty("--share", `${Math.min(100, 100 * share || 0).toFixed(1)}%`);
  return element;
}

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} kind
 * @returns {T}
 */
export function find(id, kind) {
  const element = document.getElementById(id);
  if (!(element instanceof kind)) throw new Error(`the page has no #${id}`);
  return element;
}

/**
 * Gives the element with that id these children.
 * @param {string} id
 * @param {...Child} children
 */
export function show(id, ...children) {
  patch(find(id, Element), make("div", ...children));
}

/**
 * Replaces only what differs, so that a selection or the focus outlasts a refresh.
 * @param {Element} shown
 * @param {Element} wanted
 */
function patch(shown, wanted) {
  const [old, fresh] = [[...shown.childNodes], [...wanted.childNodes]];
  old.slice(fresh.length).forEach((node) => node.remove());
  fresh.forEach((node, index) => {
    const peer = old[index];
    if (!peer) shown.append(node);
    else if (peer instanceof HTMLButtonElement && node instanceof HTMLButtonElement) patch(adopt(peer, node), node);
    else if (!peer.cloneNode().isEqualNode(node.cloneNode())) peer.replaceWith(node);
    else if (peer instanceof Element && node instanceof Element) patch(peer, node);
  });
}

/**
 * Gives a button another's attributes, since replacing it would lose the focus.
 * @param {Element} shown
 * @param {Element} wanted
 * @returns {Element}
 */
function adopt(shown, wanted) {
  return having(shown, Object.fromEntries(Array.from(wanted.attributes, ({ name, value }) => [name, value])));
}
