# promtool test rules alerts_test.yml
#
# A sample comes every 15 s. A state's series is left out where it would always be 0.
rule_files: [alerts.yml]
evaluation_interval: 5s

tests:
  - name: a rank that works longer than its peers on other hosts is slow, until it recovers
    interval: 15s
    input_series:
      - {series: 'commtrace_rank_state{job="a", instance="x", rank="0", state="running"}', values: 1x20}
      - {series: 'commtrace_rank_state{job="a", instance="y", rank="1", state="running"}', values: 1x20}
      - {series: 'commtrace_rank_work_ratio{job="a", instance="x", rank="0"}', values: 0.9x7 0.5x7 0.9x4}
      - {series: 'commtrace_rank_work_ratio{job="a", instance="y", rank="1"}', values: 0.85x7 0.9x7 0.85x4}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 110s, exp_samples: []}
      - {expr: ALERTS, eval_time: 5m, exp_samples: []}
    alert_rule_test:
      - alertname: CommtraceRankSlow
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: a, rank: "1", severity: warning}
            exp_annotations:
              summary: Rank 1 of a is slow
              description: It works 30% of each step longer than expected, while the others wait.

  - name: a whole host of two can be slow, and a rank that two watches export counts once
    interval: 15s
    input_series:
      - {series: 'commtrace_rank_state{job="a", instance="x", rank="0", state="running"}', values: 1x8}
      - {series: 'commtrace_rank_state{job="a", instance="x", rank="1", state="running"}', values: 1x8}
      - {series: 'commtrace_rank_state{job="a", instance="y", rank="2", state="running"}', values: 1x8}
      - {series: 'commtrace_rank_state{job="a", instance="y", rank="3", state="running"}', values: 1x8}
      - {series: 'commtrace_rank_state{job="a", instance="z", rank="3", state="running"}', values: 1x8}
      - {series: 'commtrace_rank_work_ratio{job="a", instance="x", rank="0"}', values: 0.75x8}
      - {series: 'commtrace_rank_work_ratio{job="a", instance="x", rank="1"}', values: 0.76x8}
      - {series: 'commtrace_rank_work_ratio{job="a", instance="y", rank="2"}', values: 0.9x8}
      - {series: 'commtrace_rank_work_ratio{job="a", instance="y", rank="3"}', values: 0.9x8}
      - {series: 'commtrace_rank_work_ratio{job="a", instance="z", rank="3"}', values: 0.9x8}
    promql_expr_test:
      - expr: &firing count by (alertname, job, rank) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="CommtraceRankSlow", job="a", rank="2"}', value: 1}
          - {labels: '{alertname="CommtraceRankSlow", job="a", rank="3"}', value: 1}

  - name: ranks are compared only within their job and their stage
    interval: 15s
    input_series:
      - {series: 'commtrace_rank_state{job="a", rank="0", state="running"}', values: 1x8}
      - {series: 'commtrace_rank_state{job="a", rank="1", state="running"}', values: 1x8}
      - {series: 'commtrace_rank_state{job="a", rank="2", state="running"}', values: 1x8}
      - {series: 'commtrace_rank_state{job="a", rank="3", state="running"}', values: 1x8}
      - {series: 'commtrace_rank_state{job="b", rank="0", state="running"}', values: 1x8}
      - {series: 'commtrace_rank_state{job="b", rank="1", state="running"}', values: 1x8}
      - {series: 'commtrace_rank_work_ratio{job="a", rank="0", stage="0"}', values: 0.3x8}
      - {series: 'commtrace_rank_work_ratio{job="a", rank="1", stage="0"}', values: 0.5x8}
      - {series: 'commtrace_rank_work_ratio{job="a", rank="2", stage="1"}', values: 0.8x8}
      - {series: 'commtrace_rank_work_ratio{job="a", rank="3", stage="1"}', values: 0.8x8}
      - {series: 'commtrace_rank_work_ratio{job="b", rank="0", stage="unknown"}', values: 0.2x8}
      - {series: 'commtrace_rank_work_ratio{job="b", rank="1", stage="unknown"}', values: 0.9x8}
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: [{labels: '{alertname="CommtraceRankSlow", job="a", rank="1"}', value: 1}]

  - name: a stage of one rank is compared with its past, and a slow link blames nobody
    interval: 15s
    input_series:
      - {series: 'commtrace_rank_state{job="a", rank="0", state="running"}', values: 1x40}
      - {series: 'commtrace_rank_state{job="a", rank="1", state="running"}', values: 1x40}
      - {series: 'commtrace_rank_state{job="a", rank="2", state="running"}', values: 1x40}
      # From 5m every rank waits for the link, and from 7m rank 1 takes three times as long.
      - {series: 'commtrace_rank_work_ratio{job="a", rank="0", stage="0"}', values: 0.3x19 0.15x7 0.15x7}
      - {series: 'commtrace_rank_work_ratio{job="a", rank="1", stage="1"}', values: 0.6x19 0.3x7 0.9x7}
      - {series: 'commtrace_rank_work_ratio{job="a", rank="2", stage="2"}', values: 0.9x19 0.45x7 0.45x7}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 4m, exp_samples: []}
      - {expr: ALERTS, eval_time: 6m, exp_samples: []}
      - expr: *firing
        eval_time: 8m
        exp_samples: [{labels: '{alertname="CommtraceRankSlow", job="a", rank="1"}', value: 1}]

  - name: a rank that writes a checkpoint is left alone, and is stuck once it has stalled
    interval: 15s
    input_series:
      - {series: 'commtrace_rank_state{job="a", instance="x", rank="0", state="waiting"}', values: 1x20}
      - {series: 'commtrace_rank_state{job="a", instance="y", rank="1", state="running"}', values: 1x11 0x8}
      - {series: 'commtrace_rank_state{job="a", instance="y", rank="1", state="stalled"}', values: 0x11 1x8}
      - {series: 'commtrace_rank_idle_seconds{job="a", instance="x", rank="0"}', values: 0+15x20}
      - {series: 'commtrace_rank_idle_seconds{job="a", instance="y", rank="1"}', values: 0+15x20}
      - {series: 'commtrace_problem{job="a", instance="x", kind="missing", rank="1"}', values: 1x20}
      # Nobody waits for this rank of another job.
      - {series: 'commtrace_rank_state{job="b", rank="1", state="stalled"}', values: 1x20}
      - {series: 'commtrace_rank_idle_seconds{job="b", rank="1"}', values: 0+15x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 170s, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="CommtraceRankStuck", job="a", rank="1"}', value: 1}]

  - name: a death is still told once its watch has ended, and the ranks that it brought down are not named
    interval: 15s
    input_series:
      - {series: 'commtrace_rank_state{job="a", rank="0", state="running"}', values: 1x3 0 stale}
      - {series: 'commtrace_rank_state{job="a", rank="0", state="raised"}', values: 0x3 1 stale}
      - {series: 'commtrace_rank_state{job="a", rank="1", state="running"}', values: 1x3 0 stale}
      - {series: 'commtrace_rank_state{job="a", rank="1", state="dead"}', values: 0x3 1 stale}
      - {series: 'commtrace_rank_state{job="a", rank="2", state="waiting"}', values: 0x3 1x12 0}
      - {series: 'commtrace_problem{job="a", kind="dead", rank="1"}', values: _x4 1 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: [{labels: '{alertname="CommtraceRankDead", job="a", rank="1"}', value: 1}]
      - {expr: ALERTS, eval_time: 7m, exp_samples: []}

  - name: a host that vanishes is named, and a job that has finished is not
    interval: 15s
    input_series:
      - {series: 'commtrace_rank_state{job="a", rank="0", state="waiting"}', values: 0x3 1x16}
      - {series: 'commtrace_rank_state{job="a", rank="1", state="running"}', values: 1x3 stale}
      - {series: 'commtrace_rank_state{job="b", rank="0", state="running"}', values: 1x3 0 stale}
      - {series: 'commtrace_rank_state{job="b", rank="0", state="closed"}', values: 0x3 1 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: [{labels: '{alertname="CommtraceRankUnseen", job="a", rank="1"}', value: 1}]

  - name: a deadlock across hosts names the job, and so does the timeout that ends it
    interval: 15s
    input_series:
      - {series: 'commtrace_rank_state{job="a", rank="0", state="waiting"}', values: 1x7 0 stale}
      - {series: 'commtrace_rank_state{job="a", rank="1", state="waiting"}', values: 1x7 0 stale}
      - {series: 'commtrace_rank_state{job="a", rank="0", state="raised"}', values: 0x7 1 stale}
      - {series: 'commtrace_rank_state{job="a", rank="1", state="raised"}', values: 0x7 1 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 90s
        exp_samples: [{labels: '{alertname="CommtraceJobHung", job="a"}', value: 1}]
      - expr: *firing
        eval_time: 4m
        exp_samples: [{labels: '{alertname="CommtraceJobFailed", job="a"}', value: 1}]

  - name: what a watch finds by itself is passed on
    interval: 15s
    input_series:
      - {series: 'commtrace_problem{job="a", kind="data_loading", rank="3"}', values: 1x4}
      - {series: 'commtrace_problem{job="a", kind="slow_link"}', values: 1x4}
    alert_rule_test:
      - alertname: CommtraceProblem
        eval_time: 30s
        exp_alerts:
          - exp_labels: {job: a, kind: data_loading, rank: "3", severity: warning}
            exp_annotations:
              summary: a has data_loading on rank 3
              description: &where "`commtrace watch` gives its cause and its line."
          - exp_labels: {job: a, kind: slow_link, severity: warning}
            exp_annotations: {summary: a has slow_link, description: *where}
