package kube

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/latch-policy/latch/daemon/internal/model"
)

const (
	pageSize    = 500
	pageTimeout = time.Minute
	// A full node starts 110 pods at once, each with up to eight reads and a write.
	clientQPS, clientBurst = 200, 1000
)

// client speaks to the few API groups that the model needs, over one connection.
type client struct {
	core, networking, discovery *rest.RESTClient
	custom                      map[schema.GroupVersion]*rest.RESTClient
}

func newClient(cfg *rest.Config) (*client, error) {
	scheme := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(corev1.AddToScheme, networkingv1.AddToScheme, discoveryv1.AddToScheme, metav1.AddMetaToScheme)
	if err := builder.AddToScheme(scheme); err != nil {
		return nil, err
	}
	groups := []schema.GroupVersion{corev1.SchemeGroupVersion, networkingv1.SchemeGroupVersion, discoveryv1.SchemeGroupVersion}
	builtIn := len(groups)
	for _, kind := range customKinds {
		for _, gvr := range model.Resources(kind) {
			gv := gvr.GroupVersion()
			scheme.AddKnownTypeWithName(gv.WithKind(kind), &document{})
			scheme.AddKnownTypeWithName(gv.WithKind(kind+"List"), &documentList{})
			metav1.AddToGroupVersion(scheme, gv)
			groups = append(groups, gv)
		}
	}

	cfg = rest.CopyConfig(cfg)
	cfg.QPS, cfg.Burst, cfg.Timeout = clientQPS, clientBurst, 0
	cfg.NegotiatedSerializer = trimmingCodecs{serializer.NewCodecFactory(scheme).WithoutConversion()}
	cfg.WarningHandler = rest.NoWarnings{}
	if cfg.UserAgent == "" {
		cfg.UserAgent = rest.DefaultKubernetesUserAgent()
	}
	httpClient, err := rest.HTTPClientFor(cfg)
	if err != nil {
		return nil, fmt.Errorf("set up a client for %s: %w", cfg.Host, err)
	}
	clients := map[schema.GroupVersion]*rest.RESTClient{}
	for i, gv := range groups {
		cfg.GroupVersion, cfg.APIPath = &gv, "/apis"
		cfg.ContentType, cfg.AcceptContentTypes = runtime.ContentTypeProtobuf, runtime.ContentTypeProtobuf+","+runtime.ContentTypeJSON
		switch {
		case gv.Group == corev1.GroupName:
			cfg.APIPath = "/api"
		case i >= builtIn:
			cfg.ContentType, cfg.AcceptContentTypes = runtime.ContentTypeJSON, runtime.ContentTypeJSON
		}
		clients[gv], err = rest.RESTClientForConfigAndClient(cfg, httpClient)
		if err != nil {
			return nil, fmt.Errorf("set up a client for %s: %w", cfg.Host, err)
		}
	}
	return &client{core: clients[groups[0]], networking: clients[groups[1]], discovery: clients[groups[2]], custom: clients}, nil
}

// resource is where the API server keeps one kind.
type resource struct {
	kind, plural string
	client       *rest.RESTClient
	// These narrow its lists.
	namespace, fieldSelector, labelSelector string
	metadataOnly                            bool
}

// acceptMetadata asks for a list without its objects' specs.
const acceptMetadata = runtime.ContentTypeProtobuf + ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1," + runtime.ContentTypeJSON

// narrow returns the part of the resource that a scope covers. A Namespace is
// listed by its name, since only a list has a version that also dates an absence.
func (r resource) narrow(sc scope, metadataOnly bool) resource {
	r.metadataOnly = metadataOnly
	if r.kind == model.KindNamespace {
		r.fieldSelector = fields.OneTermEqualSelector(metav1.ObjectNameField, sc.namespace).String()
	} else {
		r.namespace = sc.namespace
	}
	return r
}

// builtIn returns, by kind, the resources that every cluster has.
func (c *client) builtIn() map[string]resource {
	return map[string]resource{
		model.KindNamespace:     {kind: model.KindNamespace, plural: "namespaces", client: c.core},
		model.KindNode:          {kind: model.KindNode, plural: "nodes", client: c.core},
		model.KindPod:           {kind: model.KindPod, plural: "pods", client: c.core},
		model.KindNetworkPolicy: {kind: model.KindNetworkPolicy, plural: "networkpolicies", client: c.networking},
	}
}

func (r resource) get(opts metav1.ListOptions) *rest.Request {
	opts.FieldSelector, opts.LabelSelector = r.fieldSelector, r.labelSelector
	request := r.client.Get().NamespaceIfScoped(r.namespace, r.namespace != "").Resource(r.plural).
		SpecificallyVersionedParams(&opts, metav1.ParameterCodec, metav1.SchemeGroupVersion)
	if r.metadataOnly {
		request.SetHeader("Accept", acceptMetadata)
	}
	return request
}

// list calls each with every object, by a consistent read. It holds one page at a time.
func (r resource) list(ctx context.Context, each func(runtime.Object)) (resourceVersion string, err error) {
	for opts := (metav1.ListOptions{Limit: pageSize}); ; {
		page, err := r.get(opts).Timeout(pageTimeout).Do(ctx).Get()
		if err != nil {
			return "", fmt.Errorf("list %s: %w", r.plural, err)
		}
		info, err := meta.ListAccessor(page)
		if err == nil {
			err = meta.EachListItem(page, func(item runtime.Object) error { each(item); return nil })
		}
		if err != nil {
			return "", fmt.Errorf("list %s: %w", r.plural, err)
		}
		opts.Continue = info.GetContinue()
		if opts.Continue == "" {
			return info.GetResourceVersion(), nil
		}
	}
}

// Config reads a kubeconfig, or without one the pod's service account. flags names what a user could give in its place.
func Config(kubeconfig, flags string) (*rest.Config, error) {
	if kubeconfig != "" {
		config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
		if err != nil {
			return nil, fmt.Errorf("--kubeconfig: %w", err)
		}
		return config, nil
	}
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, fmt.Errorf("outside a cluster, give %s: %w", flags, err)
	}
	return config, nil
}
