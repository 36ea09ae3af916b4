# What a controller needs to run jobs in its own namespace:
#     kubectl apply -n NAMESPACE -f deploy/rbac.yaml
# Give its pod `serviceAccountName: danaus`. Workers need no rights.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: danaus
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: danaus
rules:
  - apiGroups: [apps]
    resources: [statefulsets]
    # get: to see that a cached job is still there. patch: to steer new pods away from a bad node.
    verbs: [create, delete, get, patch]
  - apiGroups: [""]
    resources: [services, secrets]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, delete]
  # For the reason why a pod is not made, or does not start.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # A client outside the cluster also needs `get` on pods, and `get` and `create` on pods/portforward.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: danaus
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: danaus
subjects:
  - kind: ServiceAccount
    name: danaus
