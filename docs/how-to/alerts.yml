groups:
  - name: perdure
    rules:
      - alert: ImplausibleLabels
        expr: perdure_implausible_labels_ratio > 0.6
        for: 1m
        annotations:
          summary: "{{ $labels.source }} teaches {{ $labels.model }} labels that it had ruled out"
      - alert: CoverageFell
        expr: perdure_check_coverage < 0.9 * max_over_time(perdure_check_coverage[1d])
        for: 5m
        annotations:
          summary: "{{ $labels.model }} answers a tenth fewer held-out rows than it did"
