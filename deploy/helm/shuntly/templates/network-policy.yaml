{{- $policy := .Values.networkPolicy | default dict }}
{{- if $policy.enabled }}
{{- $name := include "shuntly.name" . }}
{{- /* A rule with an empty `from` admits everyone, so each stands under a `with`. */}}
{{- if .Values.proxy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "shuntly.labels" (list . "proxy") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "shuntly.selector" (list . "proxy") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- with $policy.clients }}
    - from: {{ toJson . }}
      ports: {{ prepend ($policy.ports | default list) (dict "port" 11211) | toJson }}
    {{- end }}
    {{- with $policy.monitoring }}
    - from: {{ toJson . }}
      ports: [{ port: 9150 }]
    {{- end }}
    {{- if include "shuntly.refillSeconds" . }}
    # A new cache node asks whether it has been refilled.
    - from:
        - podSelector:
            matchLabels: {{- include "shuntly.selector" (list . "nodes") | nindent 14 }}
      ports: [{ port: 9150 }]
    {{- end }}
{{- else if not $policy.sidecars }}
{{- fail "with proxy.enabled=false, say who may reach the nodes in networkPolicy.sidecars" }}
{{- end }}
{{- if .Values.nodes.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-nodes
  labels: {{- include "shuntly.labels" (list . "nodes") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "shuntly.selector" (list . "nodes") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if .Values.proxy.enabled }}
    - from:
        - podSelector:
            matchLabels: {{- include "shuntly.selector" (list . "proxy") | nindent 14 }}
      ports: [{ port: 11211 }]
    {{- end }}
    {{- with $policy.sidecars }}
    - from: {{ toJson . }}
      ports: [{ port: 11211 }]
    {{- end }}
    {{- with $policy.monitoring }}
    - from: {{ toJson . }}
      ports: [{ port: 9150 }]
    {{- end }}
{{- end }}
{{- end }}
