# A small shop, and a pod in another namespace that must not reach it.
apiVersion: v1
kind: Namespace
metadata:
  name: shop
---
apiVersion: v1
kind: Namespace
metadata:
  name: playground
---
apiVersion: v1
kind: Pod
metadata:
  namespace: shop
  name: web
  labels: {app: web}
spec:
  containers:
    - name: web
      image: registry.example/shop/web
      ports: [{name: http, containerPort: 80}]
---
apiVersion: v1
kind: Pod
metadata:
  namespace: shop
  name: api
  labels: {app: api}
spec:
  containers:
    - name: api
      image: registry.example/shop/api
      ports: [{name: http, containerPort: 8080}]
---
apiVersion: v1
kind: Pod
metadata:
  namespace: shop
  name: db
  labels: {app: db}
spec:
  containers:
    - name: db
      image: registry.example/shop/db
      ports: [{name: sql, containerPort: 5432}]
---
# It has the api's label, but a podSelector matches only in the policy's own namespace.
apiVersion: v1
kind: Pod
metadata:
  namespace: playground
  name: toy
  labels: {app: api}
spec:
  containers:
    - name: toy
      image: registry.example/toy
