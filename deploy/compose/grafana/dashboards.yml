apiVersion: 1
providers:
  - name: shuntly
    type: file
    options:
      path: /dashboards
