// The shape of /status, and rates from readings of it.

/**
 * @typedef {object} Status
 * @property {string} version
 * @property {boolean} ready
 * @property {number} uptime_seconds
 * @property {number} threads
 * @property {string | null} zone
 * @property {{ generation: number, loaded_at: number, error: string | null, needs_restart: string[], warnings: string[] }} config
 * @property {{ name: string, address: string, pool: string | null }[]} listeners
 * @property {number} connections
 * @property {number} buffer_bytes
 * @property {number} buffer_limit_bytes
 * @property {Route} routes
 * @property {Pool[]} pools
 * @property {{ notices: { server: string, age_seconds: number }[], lapses: Lapse[] }} fleet
 * @property {HotKey[] | null} hot_keys
 * @property {Point[]} history
 */

/** @typedef {{ key: string, masked: boolean, listener: string | null, requests_per_second: number }} HotKey */

/**
 * @typedef {object} Route
 * @property {string} id
 * @property {string} branch
 * @property {string} route
 * @property {number} requests
 * @property {number | null} branch_requests
 * @property {Route[]} children
 */

/**
 * @typedef {object} Pool
 * @property {string} name
 * @property {number} replicas
 * @property {boolean} warming
 * @property {"own" | "waiting" | "borrowed"} home
 * @property {number} other_layouts
 * @property {Record<string, number>} requests By result.
 * @property {Server[]} servers
 * @property {Store | null} store
 * @property {{ memory_bytes: number, hit_ratio: number, actual_hit_ratio: number }[]} curve
 */

/** @typedef {{ items: number, bytes: number, limit_bytes: number, evictions: number, disk: Disk | null }} Store */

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
 * @property {"down" | "failing" | "slow" | "hung_up" | "up" | "idle" | "unreached"} state
 * @property {number | null} answered_seconds_ago
 * @property {number} forgotten_writes
 * @property {number | null} forgotten_seconds_ago
 * @property {Recent} recent
 * @property {Refill | null} refill
 * @property {"moving" | "done" | null} drain
 */

/**
 * @typedef {object} Recent
 * @property {number} requests_per_second
 * @property {number} errors_per_second
 * @property {number} error_replies_per_second
 * @property {number | null} hit_ratio
 * @property {number | null} p50_seconds
 * @property {number | null} p99_seconds
 */

/**
 * @typedef {object} Refill
 * @property {"copying" | "waiting" | "on_reads"} state
 * @property {number} percent
 * @property {number} items
 * @property {number | null} seconds_left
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

/** Rates are taken over up to this many readings, which steadies them. */
const MOST_READINGS = 4;

/** The counters of the last few readings. */
export class Rates {
  /** @type {{ uptime: number, totals: Map<string, number> }[]} Newest first. */
  #readings = [];

  /**
   * Begins a reading. Those from before a restart are forgotten.
   * @param {number} uptime
   */
  advance(uptime) {
    const earlier = this.#readings.filter((it) => it.uptime < uptime);
    this.#readings = [{ uptime, totals: new Map() }, ...earlier].slice(0, MOST_READINGS);
  }

  /**
   * Notes a counter's total and returns its growth a second, or null if it is new or has restarted.
   * @param {string} name
   * @param {number} total
   * @returns {number | null}
   */
  of(name, total) {
    const [now, ...earlier] = this.#readings;
    now.totals.set(name, total);
    const then = earlier.filter(({ totals }) => (totals.get(name) ?? Infinity) <= total).at(-1);
    return then ? (total - (then.totals.get(name) ?? 0)) / (now.uptime - then.uptime) : null;
  }
}
