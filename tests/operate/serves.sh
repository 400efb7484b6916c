# shellcheck shell=bash
# The main job, for the scripts that try a packaged shuntly. Needs memcached and curl.

# Starts two servers on the two ports after $1, and writes a config for them into the folder $2.
start_servers() {
  servers=($(($1 + 1)) $(($1 + 2)))
  local server
  for server in "${servers[@]}"; do
    memcached -u nobody -l 127.0.0.1 -p "$server" &
    retry ask "$server" version &>/dev/null
  done
  mkdir -p "$2"
  echo 'return route.prefix({ b = pools.b, e = pools.e }, route.select(function() return pools.a end))' >"$2/routes.lua"
  cat >"$2/shuntly.toml" <<END
routes = "routes.lua"
[pools]
a.servers = ["localhost:${servers[0]}"]
b.servers = ["127.0.0.1:${servers[1]}"]
e.embedded = {}
END
}

retry() {
  for _ in {1..600}; do
    ! "$@" || return 0
    sleep 0.1
  done
  "$@"
}

# ask PORT LINE...
ask() (
  exec 3<>"/dev/tcp/127.0.0.1/$1" || exit
  printf '%s\r\n' "${@:2}" quit >&3
  timeout 30 tr -d '\r' <&3 | xargs
)

is() {
  [ "$1" = "$2" ] || { echo "expected \"$2\", got \"$1\"" >&2 && return 1; }
}

# serves NAME PORT ADMIN_PORT: the proxy with that config sends each key to its place.
serves() {
  local value=$((RANDOM % 9000 + 1000)) key
  retry curl -fs -m 30 -o /dev/null --noproxy '*' "http://127.0.0.1:$3/readyz"
  [[ $(curl -fsS --noproxy '*' "http://127.0.0.1:$3/") == *"<title>"* ]]
  for key in a b e; do
    is "$(ask "$2" "set $key 0 0 4" $value "get $key")" "STORED VALUE $key 0 4 $value END"
  done
  is "$(ask "${servers[0]}" "get a b e")" "VALUE a 0 4 $value END"
  is "$(ask "${servers[1]}" "get a b e")" "VALUE b 0 4 $value END"
  echo "ok: $1 serves"
}

# serves_as NAME PORT ADMIN_PORT COMMAND...: the same, and then it stops cleanly.
serves_as() {
  "${@:4}" &
  local proxy=$!
  serves "$1" "$2" "$3"
  kill $proxy
  wait $proxy
}
