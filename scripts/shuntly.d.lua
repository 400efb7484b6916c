---@meta
-- What route scripts and `shuntly test` cases can use, for the Lua language server.

---@alias Duration string|number Such as "200ms", or seconds.
---@alias Size string|integer Such as "1MiB", or bytes.
---@alias Command
---| "get" | "gets" | "gat" | "gats" | "touch" | "delete" | "incr" | "decr"
---| "set" | "add" | "replace" | "append" | "prepend" | "cas"
---@alias Class "read"|"write"|"delete"

---@class Route
local Route = {}

---Sends a request and waits for its reply. Only inside `route.custom`.
---@param req CustomRequest
---@return Reply
function Route:send(req) end

---@class Request
---@field key string
---@field command Command
---@field class Class
---@field value string?
---@field flags integer?
---@field ttl integer?
---@field delta integer?
---@field listener string

---@class Changes
---@field command Command?
---@field key string?
---@field value string?
---@field flags integer?
---@field ttl integer?
---@field delta integer?
---@field token integer?

---@class CustomRequest: Request
---@field with fun(self: CustomRequest, changes: Changes): CustomRequest
---@field hit fun(self: CustomRequest, value: string, flags: integer?): Reply
---@field miss fun(self: CustomRequest): Reply
---@field ok fun(self: CustomRequest): Reply
---@field not_stored fun(self: CustomRequest): Reply
---@field fail fun(self: CustomRequest, message: string): Reply

---@class ReplyFields
---@field status "hit"|"miss"|"ok"|"not_found"|"not_stored"|"exists"|"error"
---@field ok boolean
---@field failed boolean
---@field value string?
---@field flags integer?
---@field token integer?
---@field message string?

---@class Reply: ReplyFields
---@field with fun(self: Reply, changes: { value: string?, flags: integer? }): Reply

---@type table<string, Route>
pools = {}

---The proxy's own zone.
---@type string?
zone = nil

---@type { info: fun(...: any), warn: fun(...: any) }
log = {}

---Names a series of `shuntly_script_events_total`. Only while the script loads.
---@param name string
---@return { add: fun(self: any, amount: integer?) }
function counter(name) end

route = {}

---The longest matching key prefix picks the route.
---@param map table<string, Route>
---@param otherwise Route?
---@param options { skip_routing_prefix: boolean? }?
---@return Route
function route.prefix(map, otherwise, options) end

---A leading "/region/cluster/" picks the route, and one with a `*` broadcasts.
---@param map table<string, Route>
---@param options { default: string, unknown_to_default: boolean?, keep: boolean? }
---@return Route
function route.routing_prefix(map, options) end

---The command's name, or else its class, picks the route.
---@param map table<Command|Class, Route>
---@param otherwise Route?
---@return Route
function route.command(map, otherwise) end

---The listener's name picks the route.
---@param map table<string, Route>
---@param otherwise Route?
---@return Route
function route.listener(map, otherwise) end

---@class HashOptions
---@field [integer] Route
---@field placement string?
---@field placement_variant string?
---@field hash string?
---@field hash_tag string?
---@field hash_stop string?
---@field hash_skip_prefix string?
---@field salt string?
---@field weights number[]?

---Shards keys over routes.
---@param options HashOptions
---@return Route
function route.hash(options) end

---Tries the next route after a failure.
---@param options { [integer]: Route, on_miss: boolean?, only_if_down: boolean? }
---@return Route
function route.failover(options) end

---@class ReplicateOptions
---@field [integer] Route
---@field min_writes integer?
---@field repair boolean?
---@field hedge (string|number)? "auto", "off" or a delay such as "5ms".
---@field spread_reads boolean?

---Keeps a copy on each route.
---@param options ReplicateOptions
---@return Route
function route.replicate(options) end

---The first route answers, and the others get each write in the background.
---@param targets Route[]
---@return Route
function route.broadcast(targets) end

---Fills misses from an old route.
---@param options { [1]: Route, from: Route, percent: number? }
---@return Route
function route.warm(options) end

---Mirrors a share of keys to the second route.
---@param options { [1]: Route, [2]: Route, percent: number? }
---@return Route
function route.shadow(options) end

---Caps expiry.
---@param options { [1]: Route, max: Duration }
---@return Route
function route.ttl(options) end

---Changes the key on the way out.
---@param options { [1]: Route, strip_routing_prefix: boolean?, strip: string?, prepend: string? }
---@return Route
function route.rewrite(options) end

---Limits the rate of requests for the whole process.
---@param options { [1]: Route, per_second: number, burst: number? }
---@return Route
function route.limit(options) end

---Answers like a cache that keeps nothing.
---@return Route
function route.miss() end

---Answers with SERVER_ERROR.
---@param message string?
---@return Route
function route.reject(message) end

---A function picks the route. It may run more than once for a request.
---@param pick fun(req: Request): Route
---@return Route
function route.select(pick) end

---A function sends requests and returns the reply.
---@param handle fun(req: CustomRequest): Reply|Route
---@return Route
function route.custom(handle) end

---Lets one client recompute a missing item while the others wait.
---@param options { [1]: Route, wait: Duration?, hold: Duration?, refresh: Duration? }
---@return Route
function route.lease(options) end

---Keeps short-lived copies in an embedded pool.
---@param options { [1]: Route, cache: Route, ttl: Duration?, only_hot: boolean? }
---@return Route
function route.near(options) end

---Lets one delete drop a whole namespace of keys.
---@param options { [1]: Route, separator: string?, cache_for: Duration? }
---@return Route
function route.namespace(options) end

---Splits large values over several items.
---@param options { [1]: Route, size: Size?, max: Size? }
---@return Route
function route.chunk(options) end

---Lets keys be longer than memcached allows.
---@param options { [1]: Route }
---@return Route
function route.digest(options) end

---@alias Target Route|[Route, CustomRequest]

---Sends to every target at once and waits for all.
---@param targets Target[]
---@param req CustomRequest?
---@return Reply[]
function route.all(targets, req) end

---Sends to every target at once and waits for the first reply that is no failure.
---@param targets Target[]
---@param req CustomRequest?
---@return Reply reply
---@return integer position
function route.first(targets, req) end

---@class CaseRequest: Changes
---@field listener string?
---@field pool string?

---@class Case
---@field get fun(self: Case, key: string, pool: string?): string?
---@field set fun(self: Case, key: string, value: string, pool: string?): boolean
---@field delete fun(self: Case, key: string, pool: string?): boolean
---@field send fun(self: Case, request: CaseRequest): ReplyFields
---@field ttl fun(self: Case, key: string, pool: string?): number?
---@field advance fun(self: Case, by: Duration)
---@field down fun(self: Case, name: string)
---@field up fun(self: Case, name: string)
---@field expect fun(self: Case, actual: any, expected: any)

---Declares a case for `shuntly test`.
---@param name string
---@param case fun(t: Case)
function test(name, case) end
