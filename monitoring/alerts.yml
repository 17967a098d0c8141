# Alerts on the metrics of `commtrace watch`, which docs/prometheus.md explains.
#
# Ranks are compared within one `job` label, so give each training job its own. No rule takes a rate, and so
# any scrape interval up to a minute will do.
groups:
  - name: commtrace
    interval: 5s
    rules:
      # A series only for the state that each rank is in. Two watches of one rank count once.
      - record: job_rank_state:commtrace_rank_state:max
        expr: max by (job, rank, state) (commtrace_rank_state) == 1

      - record: job_rank_stage:commtrace_rank_work_ratio:running
        expr: |
          max by (job, rank, stage) (commtrace_rank_work_ratio)
          and on (job, rank) job_rank_state:commtrace_rank_state:max{state="running"}

      # How many times its usual share of the step a rank now works.
      - record: job_rank_stage:commtrace_rank_work_ratio:growth
        expr: |
          job_rank_stage:commtrace_rank_work_ratio:running
          / (quantile_over_time(0.5, job_rank_stage:commtrace_rank_work_ratio:running[1h]) > 0)

      # The share of the step that a rank works beyond what is expected of it. That is the lower quartile of
      # its stage, so that half of the ranks can be slow together. A rank with no known peer is expected to
      # change as the other stages do, and costs the job nothing until it is about the busiest.
      - record: job_rank_stage:commtrace_rank_work_ratio:excess
        expr: |
          (
            job_rank_stage:commtrace_rank_work_ratio:running
            - on (job, stage) group_left ()
            (
              quantile by (job, stage) (0.25, job_rank_stage:commtrace_rank_work_ratio:running)
              and count by (job, stage) (job_rank_stage:commtrace_rank_work_ratio:running{stage!="unknown"}) > 1
            )
          )
          or
          (
            job_rank_stage:commtrace_rank_work_ratio:running
            >= on (job) group_left () 0.9 * max by (job) (job_rank_stage:commtrace_rank_work_ratio:running)
          )
          * (
            1 - quantile by (job) (0.25, job_rank_stage:commtrace_rank_work_ratio:growth)
            / on (job) group_right () job_rank_stage:commtrace_rank_work_ratio:growth
          )

      - alert: CommtraceRankSlow
        expr: max by (job, rank) (job_rank_stage:commtrace_rank_work_ratio:excess) > 0.1
        for: 20s
        labels:
          severity: warning
        annotations:
          summary: Rank {{ $labels.rank }} of {{ $labels.job }} is slow
          description: It works {{ $value | humanizePercentage }} of each step longer than expected, while the others wait.

      - alert: CommtraceRankStuck
        expr: |
          max by (job, rank) (commtrace_rank_idle_seconds)
          and on (job, rank) job_rank_state:commtrace_rank_state:max{state="stalled"}
          and on (job) job_rank_state:commtrace_rank_state:max{state="waiting"}
        for: 5s
        labels:
          severity: critical
        annotations:
          summary: Rank {{ $labels.rank }} of {{ $labels.job }} is stuck
          description: It has made no call for {{ $value | humanizeDuration }}, and other ranks wait. `commtrace diagnose` on its host gives its line.

      # The watch ends with the job, so this looks back.
      - alert: CommtraceRankDead
        expr: max by (job, rank, kind) (max_over_time(commtrace_problem{kind=~"dead|raised"}[5m]))
        labels:
          severity: critical
        annotations:
          summary: Rank {{ $labels.rank }} of {{ $labels.job }} has died
          description: It {{ if eq $labels.kind "raised" }}raised an exception{{ else }}was killed or suspended{{ end }} in the last five minutes.

      - alert: CommtraceRankUnseen
        expr: |
          max by (job, rank) (last_over_time(commtrace_rank_state{state=~"running|waiting|stalled"}[10m])) == 1
          unless on (job, rank) commtrace_rank_state
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: Rank {{ $labels.rank }} of {{ $labels.job }} is out of sight
          description: It was alive when it was last scraped. Its host is down or cut off, or its watch was stopped.

      - alert: CommtraceJobHung
        expr: |
          count by (job) (job_rank_state:commtrace_rank_state:max{state="waiting"})
          unless on (job) job_rank_state:commtrace_rank_state:max{state=~"running|stalled"}
          unless on (job) ALERTS{alertname=~"CommtraceRankDead|CommtraceRankUnseen"}
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Every live rank of {{ $labels.job }} waits in a call
          description: Suspect a deadlock, a rank that finished early, or the network. Run `commtrace diagnose` on a copy of all the journals.

      - alert: CommtraceJobFailed
        expr: |
          count by (job) (max_over_time(commtrace_rank_state{state=~"raised|dead"}[5m]) == 1)
          unless on (job) max_over_time(commtrace_problem{kind=~"dead|raised"}[10m])
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.job }} has failed in a call'
          description: No rank failed on its own. Run `commtrace diagnose` on a copy of all the journals.

      # What a watch found among its own ranks. `missing` says only that they wait for another host's.
      - alert: CommtraceProblem
        expr: max by (job, rank, kind) (commtrace_problem{kind!~"dead|raised|missing"})
        for: 10s
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.job }} has {{ $labels.kind }}{{ with $labels.rank }} on rank {{ . }}{{ end }}'
          description: "`commtrace watch` gives its cause and its line."
