// The shape of /status, and rates from two readings of it.

/**
 * @typedef {object} Status
 * @property {string} version
 * @property {boolean} ready
 * @property {number} uptime_seconds
 * @property {number} threads
 * @property {string | null} zone
 * @property {{ generation: number, error: string | null, needs_restart: string[], warnings: string[] }} config
 * @property {{ name: string }[]} listeners
 * @property {number} connections
 * @property {number} buffer_bytes
 * @property {number} buffer_limit_bytes
 * @property {Route} routes
 * @property {Pool[]} pools
 * @property {{ notices: { server: string, age_seconds: number }[], lapses: Lapse[] }} fleet
 * @property {{ key: string, requests_per_second: number }[] | null} hot_keys
 * @property {Point[]} history
 */

/** @typedef {{ id: string, branch: string, route: string, requests: number, children: Route[] }} Route */

/**
 * @typedef {object} Pool
 * @property {string} name
 * @property {number} replicas
 * @property {boolean} warming
 * @property {"own" | "waiting" | "borrowed"} home
 * @property {number} other_layouts
 * @property {Record<string, number>} requests By result.
 * @property {Server[]} servers
 * @property {{ items: number, bytes: number, limit_bytes: number, evictions: number, disk: Disk | null } | null} store
 */

/**
 * @typedef {object} Disk
 * @property {boolean} up
 * @property {number} items
 * @property {number} bytes
 * @property {number | null} limit_bytes
 */

/**
 * @typedef {object} Server
 * @property {string} address
 * @property {string | null} name
 * @property {string | null} zone
 * @property {boolean} up
 * @property {number} requests
 * @property {number} errors
 * @property {number} owed_keys
 */

/**
 * @typedef {object} Lapse
 * @property {string} server
 * @property {string} meaning
 * @property {number} count
 * @property {number} last_seconds_ago
 */

/**
 * @typedef {object} Point
 * @property {number} uptime_seconds
 * @property {number} requests_per_second
 * @property {number} errors_per_second
 * @property {number | null} hit_ratio
 * @property {number | null} p50_seconds
 * @property {number | null} p99_seconds
 */

/** The counters of one reading, compared with those of the reading before it. */
export class Rates {
  /**
   * @param {number} uptime
   * @param {Rates} [before]
   */
  constructor(uptime, before) {
    this.uptime = uptime;
    this.seconds = uptime - (before?.uptime ?? uptime);
    /** @type {Map<string, number>} */
    this.totals = new Map();
    /** @type {Map<string, number>} */
    this.earlier = before?.totals ?? new Map();
  }

  /**
   * Notes a counter's total and returns its growth a second, or null if it is new or has restarted.
   * @param {string} name
   * @param {number} total
   * @returns {number | null}
   */
  of(name, total) {
    this.totals.set(name, total);
    const earlier = this.earlier.get(name) ?? Infinity;
    return this.seconds > 0 && total >= earlier ? (total - earlier) / this.seconds : null;
  }
}
