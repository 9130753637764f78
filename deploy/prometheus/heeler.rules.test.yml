# promtool test rules heeler.rules.test.yml
rule_files: [heeler.rules.yml]
evaluation_interval: 1m

tests:
  - name: troubled watches are named until they recover, and a restart is given a minute
    interval: 1m
    input_series:
      - {series: 'heeler_watch_stalled{instance="a",watch="orders"}', values: 0 1 1 0}
      - {series: 'heeler_watch_failing{instance="a",watch="mail"}', values: 0 1 1 0}
      - {series: 'heeler_watch_dead{instance="a",watch="sync"}', values: 0 1 1 0}
      - {series: 'heeler_watch_dead{instance="a",watch="restarted"}', values: 0 0 1 0}
      - {series: 'heeler_unlabelled_watches{instance="a",state="stalled"}', values: 0 7 7 0}
      - {series: 'heeler_unlabelled_watches{instance="a",state="running"}', values: 9000x3}
    alert_rule_test:
      - eval_time: 1m
        alertname: HeelerWatchStalled
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, watch: orders}
            exp_annotations:
              summary: orders on a has stopped making progress
              description: The status page and the process's log have the cause and the stack.
      - eval_time: 1m
        alertname: HeelerWatchFailing
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, watch: mail}
            exp_annotations:
              summary: Every round of mail on a ends in an error
              description: The process is sound. Look at what the loop depends on.
      - eval_time: 1m
        alertname: HeelerUnlabelledWatchesInTrouble
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, state: stalled}
            exp_annotations:
              summary: 7 more watches on a are stalled
              description: They are past the limit on labelled names. The status page lists them.
      - eval_time: 2m
        alertname: HeelerWatchDead
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, watch: sync}
            exp_annotations: {summary: sync on a ended and nothing took its place}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 3m, exp_samples: []}

  - name: counters alert on what is new, not on an old total or a restart
    interval: 1m
    input_series:
      - {series: 'heeler_stalls_total{instance="a",group="workers"}', values: 0+1x20}
      - {series: 'heeler_stalls_total{instance="a",group="default"}', values: 40x9 41x10}
      - {series: 'heeler_locks_lost_total{instance="a"}', values: 0x14 1x5}
      - {series: 'heeler_locks_lost_total{instance="b"}', values: 3x14 0x5}
      - {series: 'heeler_alerts_failed_total{instance="a",sink="slack"}', values: 0x14 2x5}
      - {series: 'heeler_alerts_failed_total{instance="a",sink="smtp"}', values: 2x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: HeelerRepeatedStalls
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, group: workers}
            exp_annotations: {summary: Watches of group workers on a keep stalling}
      - eval_time: 20m
        alertname: HeelerLockLost
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a lost a lock that it still wanted}
      - eval_time: 20m
        alertname: HeelerAlertsUndelivered
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, sink: slack}
            exp_annotations: {summary: a cannot deliver alerts to slack}

  - name: lasting conditions alert and passing ones do not
    interval: 1m
    input_series:
      - {series: 'heeler_poller_breaker_state{instance="a",watch="mail",state="closed"}', values: 0x10}
      - {series: 'heeler_poller_breaker_state{instance="a",watch="sms",state="closed"}', values: 1x7 0x2}
      - {series: 'heeler_scanner_up{instance="a"}', values: 1x7 0x2}
      - {series: 'heeler_scanner_up{instance="b"}', values: 1x9 0}
      - {series: 'heeler_scanner_lateness_seconds_bucket{instance="a",le="0.016384"}', values: 0+50x10}
      - {series: 'heeler_scanner_lateness_seconds_bucket{instance="a",le="0.065536"}', values: 0+100x10}
      - {series: 'heeler_scanner_lateness_seconds_bucket{instance="a",le="+Inf"}', values: 0+100x10}
      - {series: 'heeler_scanner_lateness_seconds_bucket{instance="b",le="0.016384"}', values: 0+99x10}
      - {series: 'heeler_scanner_lateness_seconds_bucket{instance="b",le="+Inf"}', values: 0+100x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: HeelerBreakerOpen
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, watch: mail, state: closed}
            exp_annotations: {summary: The breaker of mail on a does not close}
      - eval_time: 10m
        alertname: HeelerScannerDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "The watchdog on a does not answer, so stalls go unseen"}
      - eval_time: 10m
        alertname: HeelerHostStarved
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a is not getting the CPU it asks for
              description: Even the watchdog wakes late. Look at CPU limits and other work on the host.

  - name: only targets that ran heeler are missed
    interval: 1m
    input_series:
      - {series: 'up{job="shop",instance="a"}', values: 1 0x20}
      - {series: 'heeler_build_info{job="shop",instance="a",version="0.1.0"}', values: 1 stale}
      - {series: 'up{job="node",instance="b"}', values: 1 0x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: HeelerUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, instance: a}
            exp_annotations: {summary: "a is frozen, gone or cut off"}
