# An InferencePool of the pods labelled app=vllm, with warmpath as its endpoint picker. In their namespace:
#   kubectl create secret generic warmpath-admin --from-literal token=$(openssl rand -hex 24)
#   kubectl apply --filename picker.yaml --filename route.yaml
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: vllm
spec:
  selector:
    matchLabels:
      app: vllm
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: warmpath-picker
    port:
      number: 9002
    failureMode: FailClose
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: warmpath-picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: warmpath-picker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [vllm]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: warmpath-picker
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: warmpath-picker
subjects:
  - kind: ServiceAccount
    name: warmpath-picker
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: warmpath-picker
data:
  warmpath.yaml: |
    listen: "off"
    picker:
      listen: ":9002"
      health_listen: ":9003"
    discovery:
      kubernetes:
        - inference_pool: vllm
    admin:
      listen: ":9190"
      token: {file: /etc/warmpath-admin/token}
    log:
      format: json
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmpath-picker
spec:
  # Replicas that don't share a scheduler place requests worse than one does.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: warmpath-picker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: warmpath-picker
    spec:
      serviceAccountName: warmpath-picker
      # The pause before the stop, and then shutdown_grace for the open streams.
      terminationGracePeriodSeconds: 320
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: warmpath
          # Build daemon/packaging/Dockerfile, and name your copy here.
          image: registry.example.com/warmpath:latest
          args: [serve, --config, /etc/warmpath/warmpath.yaml]
          env:
            # For kubectl exec ... warmpath status.
            - name: WARMPATH_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: warmpath-admin, key: token}
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: health, containerPort: 9003}
            - {name: admin, containerPort: 9190}
          livenessProbe:
            grpc: {port: 9003, service: liveness}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 9003, service: readiness}
            periodSeconds: 2
          lifecycle:
            # New requests still come until the Service has dropped this pod.
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/warmpath, readOnly: true}
            - {name: admin, mountPath: /etc/warmpath-admin, readOnly: true}
            - {name: state, mountPath: /var/lib/warmpath}
      volumes:
        - name: config
          configMap: {name: warmpath-picker}
        - name: admin
          secret: {secretName: warmpath-admin}
        # It keeps the last known pods when the container restarts.
        - name: state
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: warmpath-picker
spec:
  selector:
    app.kubernetes.io/name: warmpath-picker
  ports:
    - {name: grpc, port: 9002, targetPort: grpc, appProtocol: http2}
