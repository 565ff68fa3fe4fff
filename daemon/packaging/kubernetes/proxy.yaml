# warmpath as the proxy in front of the pods labelled app=vllm. In their namespace:
#   kubectl create secret generic warmpath-admin --from-literal token=$(openssl rand -hex 24)
#   kubectl apply --filename proxy.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: warmpath
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: warmpath
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: warmpath
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: warmpath
subjects:
  - kind: ServiceAccount
    name: warmpath
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: warmpath
data:
  warmpath.yaml: |
    listen: ":8080"
    # Kernel steering needs capabilities that this pod doesn't have.
    fast_path: "off"
    discovery:
      kubernetes:
        - selector: app=vllm
          port: 8000
    admin:
      listen: ":9190"
      token: {file: /etc/warmpath-admin/token}
    log:
      format: json
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmpath
spec:
  # Replicas that don't share a scheduler place requests worse than one does.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: warmpath
  template:
    metadata:
      labels:
        app.kubernetes.io/name: warmpath
    spec:
      serviceAccountName: warmpath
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
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9190}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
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
          configMap: {name: warmpath}
        - name: admin
          secret: {secretName: warmpath-admin}
        # It keeps the last known pods when the container restarts.
        - name: state
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: warmpath
spec:
  selector:
    app.kubernetes.io/name: warmpath
  ports:
    - {name: http, port: 80, targetPort: http}
