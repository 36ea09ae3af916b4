# A run whose controller is a pod. Its workers get the same image and volumes, and end with it.
apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  serviceAccountName: danaus
  restartPolicy: Never
  containers:
    - name: controller
      image: danaus
      command: [danaus, train, --on, kubernetes, --out, /runs/first]
      args: [--replicas, "4"]
      volumeMounts:
        - {name: runs, mountPath: /runs}
  volumes:
    # A claim with the access mode ReadWriteMany.
    - name: runs
      persistentVolumeClaim: {claimName: runs}
