// Figures as short text. One that is not known is a dash.

const UNKNOWN = "–";
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @typedef {(value: number | null) => string} Format */

/** @type {Format} */
export const count = (value) =>
  value === null ? UNKNOWN : COMPACT.format(Math.round(value * 10) / 10).replace("K", "k");

/** @type {(value: number, noun: string) => string} */
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @type {Format} */
export const percent = (value) => (value === null ? UNKNOWN : `${Number((100 * value).toFixed(1))}%`);

/** @type {Format} */
export const latency = (value) => scaled(value === null ? null : value * 1e6, 1000, ["µs", "ms", "s"]);

/** @type {Format} */
export const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);

/**
 * @param {number} seconds
 * @returns {string}
 */
export function span(seconds) {
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours >= 24) return `${Math.floor(hours / 24)}d ${hours % 24}h`;
  if (hours >= 1) return `${hours}h ${minutes % 60}m`;
  return minutes >= 1 ? `${minutes}m` : `${Math.floor(seconds)}s`;
}

/**
 * @param {number | null} value
 * @param {number} step
 * @param {string[]} units
 * @returns {string}
 */
function scaled(value, step, [unit, ...larger]) {
  if (value === null) return UNKNOWN;
  if (value >= 999.5 && larger.length > 0) return scaled(value / step, step, larger);
  return `${Number(value.toPrecision(3))} ${unit}`;
}
