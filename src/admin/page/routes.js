// The route tree, with the requests a second down each branch.

import { bar, make } from "./dom.js";
import { count } from "./format.js";

/** @import { Rates, Route, Status } from "./status.js" */

/**
 * @param {Status} status
 * @param {Rates} rates
 * @returns {Element}
 */
export function routes({ routes: root, config }, rates) {
  // A reload may give a route's id to another.
  const rateOf = (/** @type {string} */ id, /** @type {number} */ total) => rates.of(`route ${config.generation} ${id}`, total);
  const [seen, parents] = [new Set(), parentsOf(root, new Map())];
  /** @type {(route: Route, way: string) => Element} */
  const item = (route, way) => {
    const { id, branch_requests: own, children } = route;
    const rate = own === null ? rateOf(id, route.requests) : rateOf(way, own);
    const repeated = children.length > 0 && seen.has(id);
    seen.add(id);
    const remarks = [own === null && (parents.get(id) ?? 0) > 1 && "total of all branches to it", repeated && "as above"];
    const name = make(
      "span",
      route.branch && make("code.branch", route.branch),
      `${route.route} `,
      make("small", remarks.filter(Boolean).join("; ")),
    );
    const row = make("div.row", name, bar((rate ?? 0) / (rateOf(root.id, root.requests) ?? 0)), make("span", count(rate)));
    const below = children.length > 0 && !repeated;
    return make("li", row, below && make("ul", ...children.map((child, index) => item(child, `${id}.${index}`))));
  };
  return make("ul", item(root, ""));
}

/**
 * Counts the branches that lead to each route below this one.
 * @param {Route} route
 * @param {Map<string, number>} counts
 * @returns {Map<string, number>}
 */
function parentsOf(route, counts) {
  for (const child of route.children) {
    const before = counts.get(child.id) ?? 0;
    counts.set(child.id, before + 1);
    if (before === 0) parentsOf(child, counts);
  }
  return counts;
}
