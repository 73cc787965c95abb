groups:
  - name: latch
    rules:
      - alert: LatchNotReady
        # The liveness probe restarts such a daemon, and the gap in its series must not reset the alert.
        expr: max by (job, instance) (last_over_time(latch_ready[10m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: New pods cannot start on {{ $labels.instance }}
          description: Run `kubectl latch status` for the cause, and for any running pods that are not enforced.
      - alert: LatchDisabled
        expr: latch_disabled == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Network policy is turned off on {{ $labels.instance }}
          description: Everything passes until `latchd enable` is run on the node.
      - alert: LatchPodsUnenforced
        expr: latch_pods{state="Unenforced"} - ignoring (state) latch_pods_outside_policy > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} pods on {{ $labels.instance }} can bypass network policy"
          description: Run `kubectl latch status`, which names each pod and the reason.
      - alert: LatchPodsDegraded
        expr: latch_pods{state="Degraded"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods on {{ $labels.instance }} have a stricter or older policy than is written"
          description: They may lose traffic that policy allows. Run `kubectl latch status`, which names each pod and the reason.
      - alert: LatchPodsPending
        expr: latch_pods{state="Pending"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has had pods waiting for enforcement for 30 minutes"
          description: They have no sandbox yet, or are still being adopted. Find them with `kubectl latch endpoints`, and read their events.
      - alert: LatchSourceStale
        expr: latch_source_stale_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been out of sync with the cluster for {{ $value | humanizeDuration }}"
          description: The last good state stays in force, and changes are missed. Run `kubectl latch status` for the cause.
      - alert: LatchProblems
        expr: latch_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Something is not enforced as written on {{ $labels.instance }}
          description: Run `kubectl latch status`, which lists the problems.
      - alert: LatchHookLost
        expr: increase(latch_hook_repairs_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Something removed one of Latch's hooks on {{ $labels.instance }}
          description: The daemon has repaired it. Find what flushes nftables or tc on the node.
      - alert: LatchTableFilling
        expr: latch_map_entries{map!~"seats|pending|overflow|fragments"} / latch_map_capacity > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The map {{ $labels.map }} is {{ $value | humanizePercentage }} full on {{ $labels.instance }}
          description: Raise the matching --max flag of latchd before it is full.
      - alert: LatchRowsFilling
        # These maps share half of --max-rows, so policies stop fitting long before one of them is full.
        expr: sum without (map) (latch_map_entries{map=~"nets|peers|ports"}) / ignoring (map) (latch_map_capacity{map="peers"} / 2) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Policies take {{ $value | humanizePercentage }} of the rows on {{ $labels.instance }}
          description: Raise --max-rows before the largest policies fail closed.
      - alert: LatchFlowsOverQuota
        expr: increase(latch_outcomes_total{outcome="over_quota"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A pod on {{ $labels.instance }} has more flows than its quota
          description: Its further flows can be evicted. Find it with `kubectl latch conntrack`.
      - alert: LatchPodAdopted
        expr: latch_endpoints_adopted > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} pods on {{ $labels.instance }} started without Latch"
          description: Latch adopted them, but they ran without policy until then. This is expected after an install, and ends when they restart.
      - alert: LatchFlowRecordsLost
        expr: rate(latch_flow_records_lost_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Flow records are being lost on {{ $labels.instance }}, in the {{ $labels.stage }}
          description: Verdicts are not affected, but the record of them is incomplete.
  - name: latch-hub
    rules:
      - alert: LatchWithoutHub
        expr: latch_source_from_hub == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The daemon on {{ $labels.instance }} has no hub
          description: It watches every pod at the API server, and its traffic is not reported. Check that the node can reach the hub's port.
      - alert: LatchHubNotReady
        expr: latch_hub_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The hub replica on {{ $labels.instance }} takes no daemons
          description: It has not read the cluster, or has lost the API server. Its log has the cause.
      - alert: LatchHubWritesFailing
        expr: sum by (job, instance) (rate(latch_hub_status_writes_total{result="failed"}[5m]) + rate(latch_hub_report_writes_total{result="failed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The hub on {{ $labels.instance }} cannot write policy status or traffic reports
          description: Verdicts are not affected, but `kubectl latch wait` and `traffic` are. Its log has the cause.
      - alert: LatchNodesWithoutDaemon
        expr: latch_hub_silent_nodes > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes have no daemon that reports to the hub on {{ $labels.instance }}"
          description: Pods cannot start there, and policy changes do not apply. Run `kubectl latch status`, which names the nodes.
      - alert: LatchPoliciesNotEnforced
        expr: sum by (job, instance) (latch_hub_policies{state!="Enforced"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The hub on {{ $labels.instance }} has {{ $value }} policies that some node does not enforce as written"
          description: Run `kubectl get policystatuses -A -o yaml`, which names the policies, the nodes and the reasons.
