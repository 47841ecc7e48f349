groups:
  - name: ucmd
    rules:
      - alert: UcmdDown
        expr: up{job="ucmd"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: ucmd on {{ $labels.instance }} does not answer, so its engines recompute everything.
      - alert: UcmdNeverHits
        expr: rate(ucmd_requested_blocks_total[30m]) > 1 and rate(ucmd_hit_blocks_total[30m]) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: No lookup hits on {{ $labels.instance }}. Run ucmctl doctor.
      - alert: UcmdAvoidableMisses
        expr: >-
          rate(ucmd_missed_blocks_total{cause!="never_stored"}[30m])
          / ignoring(cause) group_left rate(ucmd_requested_blocks_total[30m]) > 0.2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Over a fifth of the blocks on {{ $labels.instance }} miss as {{ $labels.cause }}.
      - alert: UcmdBackendDown
        expr: ucmd_backend_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} is out of service on {{ $labels.instance }}."
      - alert: UcmdDamagedRecords
        expr: increase(ucmd_backend_damaged_entries_total[1h]) > 100
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} returns damaged records. Check its hardware."
      - alert: UcmdSlowLookups
        expr: histogram_quantile(0.99, rate(ucmd_latency_seconds_bucket{operation="lookup"}[10m])) > 0.01
        for: 10m
        labels: {severity: info}
        annotations:
          summary: Lookups take over 10 ms on {{ $labels.instance }}. The daemon may lack CPU.
      - alert: UcmdUnlocked
        expr: ucmd_locked == 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The arena on {{ $labels.instance }} can be swapped out. Set LimitMEMLOCK=infinity.
