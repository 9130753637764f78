# Alert rules for heeler. Add this file to `rule_files` in prometheus.yml.
# A watch's own limit has already been waited out, so the rules on watches add no delay.
groups:
  - name: heeler
    rules:
      - alert: HeelerWatchStalled
        expr: heeler_watch_stalled > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.watch }} on {{ $labels.instance }} has stopped making progress"
          description: The status page and the process's log have the cause and the stack.

      - alert: HeelerWatchDead
        expr: heeler_watch_dead > 0
        for: 1m # A loop that is being restarted is dead until its successor beats.
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.watch }} on {{ $labels.instance }} ended and nothing took its place"

      - alert: HeelerUnlabelledWatchesInTrouble
        expr: heeler_unlabelled_watches{state=~"stalled|dead|failing"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} more watches on {{ $labels.instance }} are {{ $labels.state }}"
          description: They are past the limit on labelled names. The status page lists them.

      - alert: HeelerWatchFailing
        expr: heeler_watch_failing > 0
        labels: {severity: critical}
        annotations:
          summary: "Every round of {{ $labels.watch }} on {{ $labels.instance }} ends in an error"
          description: The process is sound. Look at what the loop depends on.

      - alert: HeelerRepeatedStalls
        expr: increase(heeler_stalls_total[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Watches of group {{ $labels.group }} on {{ $labels.instance }} keep stalling"

      - alert: HeelerBreakerOpen
        expr: heeler_poller_breaker_state{state="closed"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The breaker of {{ $labels.watch }} on {{ $labels.instance }} does not close"

      - alert: HeelerLockLost
        expr: increase(heeler_locks_lost_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lost a lock that it still wanted"

      - alert: HeelerAlertsUndelivered
        expr: increase(heeler_alerts_failed_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot deliver alerts to {{ $labels.sink }}"

      - alert: HeelerHostStarved
        expr: |
          histogram_quantile(0.9, rate(heeler_scanner_lateness_seconds_bucket[5m])) > 0.02
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not getting the CPU it asks for"
          description: Even the watchdog wakes late. Look at CPU limits and other work on the host.

      - alert: HeelerScannerDown
        expr: heeler_scanner_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The watchdog on {{ $labels.instance }} does not answer, so stalls go unseen"

      - alert: HeelerUnreachable
        expr: up == 0 and on (job, instance) last_over_time(heeler_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is frozen, gone or cut off"
