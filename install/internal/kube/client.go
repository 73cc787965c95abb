// Package kube holds the installer's two jobs at the API server: removing a
// node's start-up taint, and waiting for an uninstall to finish.
package kube

import (
	"errors"
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// Client knows the core and apps groups only. client-go's typed clients would
// link every group into a program that runs as a probe.
type Client struct{ rest *rest.RESTClient }

// NewClient uses the kubeconfig, or the pod's service account if that is empty.
func NewClient(kubeconfig string) (Client, error) {
	config, err := rest.InClusterConfig()
	if kubeconfig != "" {
		config, err = clientcmd.BuildConfigFromFlags("", kubeconfig)
	}
	if err != nil {
		return Client{}, fmt.Errorf("find the API server, from --kubeconfig or else from inside a pod: %w", err)
	}
	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), appsv1.AddToScheme(scheme)); err != nil {
		return Client{}, err
	}
	config.APIPath, config.GroupVersion = "/api", &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	client, err := rest.RESTClientFor(config)
	return Client{client}, err
}
