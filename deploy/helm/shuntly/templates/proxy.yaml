{{- if .Values.proxy.enabled }}
{{- $proxy := .Values.proxy }}
{{- $part := list . "proxy" }}
{{- $name := include "shuntly.name" . }}
apiVersion: apps/v1
kind: {{ $proxy.kind }}
metadata:
  name: {{ $name }}
  labels: {{- include "shuntly.labels" $part | nindent 4 }}
spec:
  {{- if eq $proxy.kind "Deployment" }}
  replicas: {{ $proxy.replicas }}
  {{- end }}
  # The new proxy is ready before the old one stops.
  {{ ternary "strategy" "updateStrategy" (eq $proxy.kind "Deployment") }}:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "shuntly.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shuntly.labels" $part | nindent 8 }}
      annotations: {{ toJson $proxy.podAnnotations }}
    spec:
      {{- include "shuntly.pod" $part | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $proxy.shutdownDelay 15 }}
      containers:
        - name: shuntly
          image: {{ include "shuntly.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # These need a restart, so they are here, where a change replaces the Pods.
          args:
            - --config=/etc/shuntly/shuntly.toml
            - --threads={{ $proxy.threads }}
            - --admin={{ include "shuntly.host" . }}:9150
          env: {{ toJson $proxy.env }}
          ports:
            - { name: memcache, containerPort: 11211 }
            - { name: admin, containerPort: 9150 }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          resources: {{ toJson $proxy.resources }}
          securityContext: {{- include "shuntly.confined" . | nindent 12 }}
          volumeMounts:
            - { name: config, mountPath: /etc/shuntly, readOnly: true }
            {{- with $proxy.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: { name: {{ $name }} }
        {{- with $proxy.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "shuntly.labels" $part | nindent 4 }}
spec:
  {{- if eq $proxy.kind "DaemonSet" }}
  internalTrafficPolicy: Local
  {{- end }}
  ipFamilyPolicy: {{ $proxy.ipFamilyPolicy | default "SingleStack" }}
  selector: {{- include "shuntly.selector" $part | nindent 4 }}
  ports:
    - { name: memcache, port: 11211, targetPort: memcache }
{{- if include "shuntly.refillSeconds" . }}
---
# Where a new cache node asks whether it has been refilled.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-admin
  labels: {{- include "shuntly.labels" $part | nindent 4 }}
spec:
  selector: {{- include "shuntly.selector" $part | nindent 4 }}
  ports:
    - { name: admin, port: 9150, targetPort: admin }
{{- end }}
{{- if eq $proxy.kind "Deployment" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "shuntly.labels" $part | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "shuntly.selector" $part | nindent 6 }}
{{- end }}
{{- end }}
