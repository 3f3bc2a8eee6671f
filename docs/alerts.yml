# Prometheus rules for two copies of a consumer. Replace "receipts" with the name of your job.
# A restart makes a copy's series vanish for a while, and the standby's appear, which would reset an
# alert's timer. So the rules look at the whole job, over two minutes.
groups:
  - name: dynapoll
    rules:
      - alert: DynapollNobodyDelivering
        # Only the holder has this sample, so this also fires if every copy is standing by.
        expr: absent(dynapoll_behind_seconds{job="receipts"})
        for: 2m
        annotations:
          summary: No copy of the consumer is delivering.
      - alert: DynapollBehind
        # A backfill may rightly take hours, so it is allowed 12.
        expr: >
          max by (job) (max_over_time(dynapoll_behind_seconds[2m])) > 12 * 3600
          or (
            max by (job) (
              max_over_time(dynapoll_behind_seconds[2m])
              unless max_over_time(dynapoll_backfilled_items[2m])
            ) > 300
          )
        for: 5m
        annotations:
          summary: "{{ $labels.job }} is {{ $value | humanizeDuration }} behind. The stream keeps 24h."
      - alert: DynapollEventsParked
        expr: max by (job) (max_over_time(dynapoll_parked_events[2m])) > 0
        for: 5m
        annotations:
          summary: "{{ $labels.job }} has {{ $value }} parked events."
      - alert: DynapollNoStandby
        # With no holder either, the first rule fires.
        expr: >
          (sum(dynapoll_standing_by{job="receipts"}) or vector(0)) == 0
          and on () count(dynapoll_behind_seconds{job="receipts"})
        for: 5m
        annotations:
          summary: No copy of the consumer is standing by.
