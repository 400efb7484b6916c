# promtool test rules alerts.test.yml. Each alert is shown quiet, then firing.
rule_files: [alerts.yml]

tests:
  - name: ShuntlyDown
    interval: 1m
    input_series:
      - series: 'up{job="shuntly", instance="a:9150"}'
        values: 1x4 0x10
      - series: 'up{job="other", instance="b:80"}'
        values: 0x15
    alert_rule_test:
      - { alertname: ShuntlyDown, eval_time: 6m, exp_alerts: [] }
      - alertname: ShuntlyDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, job: shuntly, instance: "a:9150" }
            exp_annotations:
              summary: a:9150 cannot be scraped.

  - name: ShuntlyRequestsFailing
    interval: 1m
    input_series:
      - series: 'shuntly_requests_total{job="shuntly", instance="a:9150", result="hit"}'
        values: 0+900x30
      - series: 'shuntly_requests_total{job="shuntly", instance="a:9150", result="error"}'
        values: 0+1x10 110+100x19
    alert_rule_test:
      - { alertname: ShuntlyRequestsFailing, eval_time: 10m, exp_alerts: [] }
      - alertname: ShuntlyRequestsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, job: shuntly, instance: "a:9150" }
            exp_annotations:
              summary: a:9150 fails 10% of requests.

  - name: ShuntlyServerDown
    interval: 1m
    input_series:
      - series: 'shuntly_server_up{job="shuntly", instance="a:9150", server="m:11211"}'
        values: 1x4 0x10
      - series: 'shuntly_server_up{job="shuntly", instance="a:9150", server="n:11211"}'
        values: 1x15
    alert_rule_test:
      - { alertname: ShuntlyServerDown, eval_time: 6m, exp_alerts: [] }
      - alertname: ShuntlyServerDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, server: "m:11211" }
            exp_annotations:
              summary: m:11211 is down for 1 of the proxies.

  - name: ShuntlyServerFlapping
    interval: 1m
    input_series:
      - series: 'shuntly_server_state_changes_total{job="shuntly", instance="a:9150", server="m:11211"}'
        values: 0x9 2x10 4+2x10
    alert_rule_test:
      - { alertname: ShuntlyServerFlapping, eval_time: 19m, exp_alerts: [] }
      - alertname: ShuntlyServerFlapping
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, server: "m:11211" }
            exp_annotations:
              summary: m:11211 keeps going down and coming back.

  # In these three, m goes bad after 20 minutes. So is o from the start, but so is all of its pool.
  - name: ShuntlyServerMissing
    interval: 1m
    input_series:
      - series: 'shuntly_pool_member{job="shuntly", instance="a:9150", server="m:11211", pool="main"}'
        values: 1x40
      - series: 'shuntly_pool_member{job="shuntly", instance="a:9150", server="n:11211", pool="main"}'
        values: 1x40
      - series: 'shuntly_pool_member{job="shuntly", instance="a:9150", server="o:11211", pool="other"}'
        values: 1x40
      - series: 'shuntly_server_hits_total{job="shuntly", instance="a:9150", server="m:11211"}'
        values: 0+900x20 18500+500x19
      - series: 'shuntly_server_misses_total{job="shuntly", instance="a:9150", server="m:11211"}'
        values: 0+100x20 2500+500x19
      - series: 'shuntly_server_hits_total{job="shuntly", instance="a:9150", server="n:11211"}'
        values: 0+900x40
      - series: 'shuntly_server_misses_total{job="shuntly", instance="a:9150", server="n:11211"}'
        values: 0+100x40
      - series: 'shuntly_server_hits_total{job="shuntly", instance="a:9150", server="o:11211"}'
        values: 0+500x40
      - series: 'shuntly_server_misses_total{job="shuntly", instance="a:9150", server="o:11211"}'
        values: 0+500x40
    alert_rule_test:
      - { alertname: ShuntlyServerMissing, eval_time: 19m, exp_alerts: [] }
      - alertname: ShuntlyServerMissing
        eval_time: 39m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, pool: main, server: "m:11211" }
            exp_annotations:
              summary: The hit ratio of m:11211 is 40% below the best in pool main.

  - name: ShuntlyServerFailing
    interval: 1m
    input_series:
      - series: 'shuntly_pool_member{job="shuntly", instance="a:9150", server="m:11211", pool="main"}'
        values: 1x40
      - series: 'shuntly_pool_member{job="shuntly", instance="a:9150", server="n:11211", pool="main"}'
        values: 1x40
      - series: 'shuntly_pool_member{job="shuntly", instance="a:9150", server="o:11211", pool="other"}'
        values: 1x40
      - series: 'shuntly_server_errors_total{job="shuntly", instance="a:9150", server="m:11211"}'
        values: 0x20 40+40x19
      - series: 'shuntly_server_error_replies_total{job="shuntly", instance="a:9150", server="m:11211"}'
        values: 0x20 60+60x19
      - series: 'shuntly_server_error_replies_total{job="shuntly", instance="a:9150", server="n:11211"}'
        values: 0x40
      - series: 'shuntly_server_error_replies_total{job="shuntly", instance="a:9150", server="o:11211"}'
        values: 0x40
      - series: 'shuntly_server_errors_total{job="shuntly", instance="a:9150", server="n:11211"}'
        values: 0x40
      - series: 'shuntly_server_errors_total{job="shuntly", instance="a:9150", server="o:11211"}'
        values: 0+100x40
      - series: 'shuntly_server_requests_total{job="shuntly", instance="a:9150", server="m:11211"}'
        values: 0+1000x40
      - series: 'shuntly_server_requests_total{job="shuntly", instance="a:9150", server="n:11211"}'
        values: 0+1000x40
      - series: 'shuntly_server_requests_total{job="shuntly", instance="a:9150", server="o:11211"}'
        values: 0+1000x40
    alert_rule_test:
      - { alertname: ShuntlyServerFailing, eval_time: 19m, exp_alerts: [] }
      - alertname: ShuntlyServerFailing
        eval_time: 39m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, pool: main, server: "m:11211" }
            exp_annotations:
              summary: m:11211 fails 10% more of its requests than the best in pool main.

  - name: ShuntlyServerSlow
    interval: 1m
    input_series:
      - series: 'shuntly_pool_member{job="shuntly", instance="a:9150", server="m:11211", pool="main"}'
        values: 1x40
      - series: 'shuntly_pool_member{job="shuntly", instance="a:9150", server="n:11211", pool="main"}'
        values: 1x40
      - series: 'shuntly_pool_member{job="shuntly", instance="a:9150", server="o:11211", pool="other"}'
        values: 1x40
      - series: 'shuntly_server_latency_seconds_bucket{job="shuntly", instance="a:9150", server="m:11211", le="0.001"}'
        values: 0+1000x20 20000x19
      - series: 'shuntly_server_latency_seconds_bucket{job="shuntly", instance="a:9150", server="m:11211", le="0.1"}'
        values: 0+1000x40
      - series: 'shuntly_server_latency_seconds_bucket{job="shuntly", instance="a:9150", server="m:11211", le="+Inf"}'
        values: 0+1000x40
      - series: 'shuntly_server_latency_seconds_bucket{job="shuntly", instance="a:9150", server="n:11211", le="0.001"}'
        values: 0+1000x40
      - series: 'shuntly_server_latency_seconds_bucket{job="shuntly", instance="a:9150", server="n:11211", le="0.1"}'
        values: 0+1000x40
      - series: 'shuntly_server_latency_seconds_bucket{job="shuntly", instance="a:9150", server="n:11211", le="+Inf"}'
        values: 0+1000x40
      - series: 'shuntly_server_latency_seconds_bucket{job="shuntly", instance="a:9150", server="o:11211", le="0.001"}'
        values: 0x40
      - series: 'shuntly_server_latency_seconds_bucket{job="shuntly", instance="a:9150", server="o:11211", le="0.1"}'
        values: 0+1000x40
      - series: 'shuntly_server_latency_seconds_bucket{job="shuntly", instance="a:9150", server="o:11211", le="+Inf"}'
        values: 0+1000x40
    alert_rule_test:
      - { alertname: ShuntlyServerSlow, eval_time: 19m, exp_alerts: [] }
      - alertname: ShuntlyServerSlow
        eval_time: 39m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, pool: main, server: "m:11211" }
            exp_annotations:
              summary: m:11211 takes 100 times as long as the best in pool main.

  - name: ShuntlyPoolSlow
    interval: 1m
    input_series:
      - series: 'shuntly_pool_latency_seconds_bucket{job="shuntly", instance="a:9150", pool="main", le="0.01"}'
        values: 0+100x15 1590+90x20
      - series: 'shuntly_pool_latency_seconds_bucket{job="shuntly", instance="a:9150", pool="main", le="1"}'
        values: 0+100x36
      - series: 'shuntly_pool_latency_seconds_bucket{job="shuntly", instance="a:9150", pool="main", le="+Inf"}'
        values: 0+100x36
    alert_rule_test:
      - { alertname: ShuntlyPoolSlow, eval_time: 15m, exp_alerts: [] }
      - alertname: ShuntlyPoolSlow
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, pool: main }
            exp_annotations:
              summary: Over 1% of requests to pool main take more than 50 ms.

  - name: ShuntlyWritesForgotten
    interval: 1m
    input_series:
      - series: 'shuntly_server_forgotten_writes_total{job="shuntly", instance="a:9150", server="m:11211"}'
        values: 5x15 6x5
    alert_rule_test:
      - { alertname: ShuntlyWritesForgotten, eval_time: 15m, exp_alerts: [] }
      - alertname: ShuntlyWritesForgotten
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, server: "m:11211" }
            exp_annotations:
              summary: m:11211 missed more writes than its log holds, and may serve old values.

  - name: ShuntlyFleetLapse
    interval: 1m
    input_series:
      - series: 'shuntly_fleet_lapses_total{job="shuntly", instance="a:9150", reason="lost"}'
        values: 5x15 6x5
      - series: 'shuntly_fleet_lapses_total{job="shuntly", instance="a:9150", reason="unread"}'
        values: 0x21
    alert_rule_test:
      - { alertname: ShuntlyFleetLapse, eval_time: 15m, exp_alerts: [] }
      - alertname: ShuntlyFleetLapse
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, reason: lost }
            exp_annotations:
              summary: Proxies could not share missed writes (lost), and may serve stale values.

  - name: ShuntlyNoticeOld
    interval: 1m
    input_series:
      - series: 'shuntly_fleet_oldest_notice_seconds{job="shuntly", instance="a:9150"}'
        values: 0+60x20
      - series: 'shuntly_fleet_oldest_notice_seconds{job="shuntly", instance="b:9150"}'
        values: 0x20
    alert_rule_test:
      - { alertname: ShuntlyNoticeOld, eval_time: 15m, exp_alerts: [] }
      - alertname: ShuntlyNoticeOld
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly }
            exp_annotations:
              summary: A server has had an open notice for 16m 0s; the status page names it.

  - name: ShuntlyConfigRefused
    interval: 1m
    input_series:
      - series: 'shuntly_config_ok{job="shuntly", instance="a:9150"}'
        values: 1 0 0 1 0x10
    alert_rule_test:
      - { alertname: ShuntlyConfigRefused, eval_time: 8m, exp_alerts: [] }
      - alertname: ShuntlyConfigRefused
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, instance: "a:9150" }
            exp_annotations:
              summary: a:9150 refused its new config and would not start again with it.

  - name: ShuntlyNeedsRestart
    interval: 1m
    input_series:
      - series: 'shuntly_config_needs_restart{job="shuntly", instance="a:9150"}'
        values: 0x9 1x70
    alert_rule_test:
      - { alertname: ShuntlyNeedsRestart, eval_time: 65m, exp_alerts: [] }
      - alertname: ShuntlyNeedsRestart
        eval_time: 75m
        exp_alerts:
          - exp_labels: { severity: info, job: shuntly, instance: "a:9150" }
            exp_annotations:
              summary: a:9150 has changed settings that only a restart applies.

  - name: ShuntlyDiscoveryFailing
    interval: 1m
    input_series:
      - series: 'shuntly_discovery_failures_total{job="shuntly", instance="a:9150"}'
        values: 0 1x15 13+12x15
    alert_rule_test:
      - { alertname: ShuntlyDiscoveryFailing, eval_time: 12m, exp_alerts: [] }
      - alertname: ShuntlyDiscoveryFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, instance: "a:9150" }
            exp_annotations:
              summary: a:9150 cannot refresh a pool's members and keeps the last list.

  - name: ShuntlyLuaErrors
    interval: 1m
    input_series:
      - series: 'shuntly_lua_errors_total{job="shuntly", instance="a:9150"}'
        values: 0 1x15 2+1x15
    alert_rule_test:
      - { alertname: ShuntlyLuaErrors, eval_time: 12m, exp_alerts: [] }
      - alertname: ShuntlyLuaErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, instance: "a:9150" }
            exp_annotations:
              summary: The route script of a:9150 fails requests; its log gives the line.

  - name: ShuntlyRefillLong
    interval: 1m
    input_series:
      - series: 'shuntly_server_refilling{job="shuntly", instance="a:9150", pool="main", server="s:1"}'
        values: 0x9 1x70 0x10
      - series: 'shuntly_requests_total{job="shuntly", instance="a:9150", command="get", result="hit"}'
        values: 0+60x90
      - series: 'shuntly_server_refilling{job="shuntly", instance="idle:9150", pool="main", server="s:1"}'
        values: 0x9 1x81
      - series: 'shuntly_requests_total{job="shuntly", instance="idle:9150", command="get", result="hit"}'
        values: 5x90
    alert_rule_test:
      - { alertname: ShuntlyRefillLong, eval_time: 60m, exp_alerts: [] }
      - alertname: ShuntlyRefillLong
        eval_time: 75m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, pool: main, server: "s:1" }
            exp_annotations:
              summary: s:1 has been refilling for an hour, so no other server of pool main may restart.
      - { alertname: ShuntlyRefillLong, eval_time: 85m, exp_alerts: [] }

  - name: ShuntlyServerDrained
    interval: 1m
    input_series:
      - series: 'shuntly_server_drained{job="shuntly", instance="a:9150", pool="main", server="s:1"}'
        values: 0x9 1x70
    alert_rule_test:
      - { alertname: ShuntlyServerDrained, eval_time: 60m, exp_alerts: [] }
      - alertname: ShuntlyServerDrained
        eval_time: 75m
        exp_alerts:
          - exp_labels: { severity: info, job: shuntly, pool: main, server: "s:1" }
            exp_annotations:
              summary: s:1 is drained; take it out of pool main and switch it off.

  - name: ShuntlyDiskGivenUp
    interval: 1m
    input_series:
      - series: 'shuntly_store_disk_up{job="shuntly", instance="a:9150", pool="main"}'
        values: 1x4 0x5
    alert_rule_test:
      - { alertname: ShuntlyDiskGivenUp, eval_time: 3m, exp_alerts: [] }
      - alertname: ShuntlyDiskGivenUp
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, instance: "a:9150", pool: main }
            exp_annotations:
              summary: a:9150 has given up the disk of pool main; its log says why.

  - name: ShuntlyBuffersFull
    interval: 1m
    input_series:
      - series: 'shuntly_buffer_bytes{job="shuntly", instance="a:9150"}'
        values: 50x9 73x10
      - series: 'shuntly_buffer_limit_bytes{job="shuntly", instance="a:9150"}'
        values: 100x20
    alert_rule_test:
      - { alertname: ShuntlyBuffersFull, eval_time: 12m, exp_alerts: [] }
      - alertname: ShuntlyBuffersFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, job: shuntly, instance: "a:9150" }
            exp_annotations:
              summary: a:9150 is short of buffer_memory, so its clients wait.
