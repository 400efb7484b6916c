# Only ShuntlyDown depends on how shuntly is scraped: it expects the job's name to hold "shuntly".
groups:
  - name: shuntly
    rules:
      - alert: ShuntlyDown
        expr: up{job=~".*shuntly.*"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: ShuntlyRequestsFailing
        expr: |
          sum by (job, instance) (rate(shuntly_requests_total{result="error"}[5m]))
            / sum by (job, instance) (rate(shuntly_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of requests."

      - alert: ShuntlyServerDown
        expr: count by (job, server) (shuntly_server_up == 0)
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} is down for {{ $value }} of the proxies."

      - alert: ShuntlyServerFlapping
        expr: max by (job, server) (increase(shuntly_server_state_changes_total[15m])) > 6
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} keeps going down and coming back."

      # Each of these three has a figure for every server of every pool, and compares it with the pool's best.
      - record: pool_server:shuntly_hit_ratio:rate5m
        expr: |
          sum by (job, server) (rate(shuntly_server_hits_total[5m]))
            / (sum by (job, server) (rate(shuntly_server_hits_total[5m]) + rate(shuntly_server_misses_total[5m])) >= 10)
            * on (job, server) group_right () max by (job, pool, server) (shuntly_pool_member)

      - record: pool_server:shuntly_error_ratio:rate5m
        expr: |
          sum by (job, server) (rate(shuntly_server_errors_total[5m]) + rate(shuntly_server_error_replies_total[5m]))
            / (sum by (job, server) (rate(shuntly_server_requests_total[5m])) >= 1)
            * on (job, server) group_right () max by (job, pool, server) (shuntly_pool_member)

      - record: pool_server:shuntly_latency_seconds:p99_5m
        expr: |
          (histogram_quantile(0.99, sum by (job, server, le) (rate(shuntly_server_latency_seconds_bucket[5m]))) >= 0)
            * on (job, server) group_right () max by (job, pool, server) (shuntly_pool_member)

      - alert: ShuntlyServerMissing
        expr: |
          max by (job, pool) (pool_server:shuntly_hit_ratio:rate5m)
            - on (job, pool) group_right () pool_server:shuntly_hit_ratio:rate5m > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The hit ratio of {{ $labels.server }} is {{ $value | humanizePercentage }} below the best in pool {{ $labels.pool }}."

      - alert: ShuntlyServerFailing
        expr: |
          pool_server:shuntly_error_ratio:rate5m
            - on (job, pool) group_left () min by (job, pool) (pool_server:shuntly_error_ratio:rate5m) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} fails {{ $value | humanizePercentage }} more of its requests than the best in pool {{ $labels.pool }}."

      - alert: ShuntlyServerSlow
        expr: |
          (pool_server:shuntly_latency_seconds:p99_5m > 0.005)
            / on (job, pool) group_left () min by (job, pool) (pool_server:shuntly_latency_seconds:p99_5m) > 4
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.server }} takes {{ $value | printf "%.0f" }} times as long as the best in pool {{ $labels.pool }}.'

      - alert: ShuntlyPoolSlow
        expr: |
          histogram_quantile(0.99,
            sum by (job, pool, le) (rate(shuntly_pool_latency_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of requests to pool {{ $labels.pool }} take more than 50 ms."

      # An idle proxy may not hear that a refill has ended, so only those with traffic count.
      - alert: ShuntlyRefillLong
        expr: |
          max by (job, pool, server) (shuntly_server_refilling
            and on (job, instance) rate(shuntly_requests_total[5m]) > 0) == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} has been refilling for an hour, so no other server of pool {{ $labels.pool }} may restart."

      - alert: ShuntlyServerDrained
        expr: max by (job, pool, server) (shuntly_server_drained) == 1
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.server }} is drained; take it out of pool {{ $labels.pool }} and switch it off."

      - alert: ShuntlyWritesForgotten
        expr: sum by (job, server) (increase(shuntly_server_forgotten_writes_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} missed more writes than its log holds, and may serve old values."

      - alert: ShuntlyFleetLapse
        expr: sum by (job, reason) (increase(shuntly_fleet_lapses_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Proxies could not share missed writes ({{ $labels.reason }}), and may serve stale values."

      - alert: ShuntlyNoticeOld
        expr: max by (job) (shuntly_fleet_oldest_notice_seconds) > 900
        labels: { severity: warning }
        annotations:
          summary: "A server has had an open notice for {{ $value | humanizeDuration }}; the status page names it."

      - alert: ShuntlyConfigRefused
        expr: shuntly_config_ok == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its new config and would not start again with it."

      - alert: ShuntlyNeedsRestart
        expr: shuntly_config_needs_restart > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} has changed settings that only a restart applies."

      - alert: ShuntlyDiscoveryFailing
        expr: rate(shuntly_discovery_failures_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot refresh a pool's members and keeps the last list."

      - alert: ShuntlyLuaErrors
        expr: rate(shuntly_lua_errors_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The route script of {{ $labels.instance }} fails requests; its log gives the line."

      - alert: ShuntlyDiskGivenUp
        expr: shuntly_store_disk_up == 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has given up the disk of pool {{ $labels.pool }}; its log says why."

      # Requests wait when they would take it past three quarters, which holds it just below that.
      - alert: ShuntlyBuffersFull
        expr: shuntly_buffer_bytes / shuntly_buffer_limit_bytes > 0.7
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is short of buffer_memory, so its clients wait."
