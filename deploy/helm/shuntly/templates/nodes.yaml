{{- if .Values.nodes.enabled }}
{{- $nodes := .Values.nodes }}
{{- $part := list . "nodes" }}
{{- $name := printf "%s-nodes" (include "shuntly.name" .) }}
{{- $memory := dict "memory" (printf "%dMi" (add $nodes.memory (div $nodes.memory 4) 192)) }}
{{- $refillSeconds := include "shuntly.refillSeconds" . }}
{{- $volume := $nodes.volume | default dict }}
{{- if and $volume.size (ne $nodes.engine "shuntly") }}
{{- fail "nodes.volume needs nodes.engine=shuntly" }}
{{- else if and $volume.disk (not $volume.size) }}
{{- fail "nodes.volume.disk needs nodes.volume.size" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "shuntly.labels" $part | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ $nodes.replicas }}
  podManagementPolicy: {{ include "shuntly.nodesPolicy" . }}
  # Lets every proxy find a replaced node before the next one goes.
  minReadySeconds: 30
  selector:
    matchLabels: {{- include "shuntly.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shuntly.labels" $part | nindent 8 }}
      annotations: {{ toJson $nodes.podAnnotations }}
    spec:
      {{- include "shuntly.pod" $part | nindent 6 }}
      {{- if $volume.size }}
      terminationGracePeriodSeconds: {{ $volume.stopSeconds | default 120 }}
      {{- end }}
      containers:
        - name: {{ $nodes.engine }}
          {{- if eq $nodes.engine "memcached" }}
          image: {{ quote $nodes.memcachedImage }}
          args: [-m, "{{ int $nodes.memory }}", -t, "{{ $nodes.threads }}", -c, "8192"]
          {{- else }}
          image: {{ include "shuntly.image" . | quote }}
          args:
            - --listen={{ include "shuntly.host" . }}:11211
            - --admin={{ include "shuntly.host" . }}:9150
            - --memory={{ int $nodes.memory }}
            - --threads={{ $nodes.threads }}
            - --log-format=json
            {{- with $volume.disk }}
            - --disk={{ . }}
            {{- end }}
            {{- if $volume.size }}
            - --dir=/var/lib/shuntly/store
          volumeMounts:
            - { name: store, mountPath: /var/lib/shuntly }
            {{- end }}
          {{- end }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          ports:
            - { name: memcache, containerPort: 11211 }
          {{- with $refillSeconds }}
          # It always passes in the end, since a failure would restart the node, empty again.
          startupProbe:
            exec:
              command:
                - sh
                - -c
                - timeout {{ . }} sh -c 'until wget -q -T 15 -O /dev/null "$0"; do sleep 2; done' "$0" || true
                - http://{{ include "shuntly.name" $ }}-admin:9150/safe-to-restart?pool=main
            initialDelaySeconds: 5
            timeoutSeconds: {{ add . 30 }}
          {{- end }}
          readinessProbe:
            tcpSocket: { port: memcache }
            periodSeconds: 2
          resources: {{ $nodes.resources | default (dict "requests" $memory "limits" $memory) | toJson }}
          securityContext: {{- include "shuntly.confined" . | nindent 12 }}
  {{- if $volume.size }}
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote $volume.size }} }
  {{- end }}
---
# Headless, so that DNS has an SRV record for each Pod, under a name that outlives its address.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "shuntly.labels" $part | nindent 4 }}
spec:
  clusterIP: None
  {{- if $refillSeconds }}
  # The proxies must find a node to refill it, and only then is it ready.
  publishNotReadyAddresses: true
  {{- end }}
  selector: {{- include "shuntly.selector" $part | nindent 4 }}
  ports:
    - { name: memcache, port: 11211, targetPort: memcache }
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
