package kube

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"

	"github.com/latch-policy/latch/daemon/internal/model"
)

const (
	clusterPolicies = "clusternetworkpolicies"
	pageSize        = 500
	pageTimeout     = time.Minute
	// A full node starts 110 pods at once, each with up to five reads and a write.
	clientQPS, clientBurst = 200, 700
)

// client speaks to the few API groups that the model needs, over one connection.
type client struct {
	core, networking, discovery *rest.RESTClient
	// clusterPolicy follows the order of model.ClusterPolicyVersions.
	clusterPolicy []*rest.RESTClient
}

func newClient(cfg *rest.Config) (*client, error) {
	scheme := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(corev1.AddToScheme, networkingv1.AddToScheme, discoveryv1.AddToScheme, metav1.AddMetaToScheme)
	if err := builder.AddToScheme(scheme); err != nil {
		return nil, err
	}
	groups := []schema.GroupVersion{corev1.SchemeGroupVersion, networkingv1.SchemeGroupVersion, discoveryv1.SchemeGroupVersion}
	for _, version := range model.ClusterPolicyVersions {
		gv := schema.GroupVersion{Group: model.ClusterPolicyGroup, Version: version}
		scheme.AddKnownTypeWithName(gv.WithKind(model.KindClusterPolicy), &clusterPolicy{})
		scheme.AddKnownTypeWithName(gv.WithKind(model.KindClusterPolicy+"List"), &clusterPolicyList{})
		metav1.AddToGroupVersion(scheme, gv)
		groups = append(groups, gv)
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
	var clients []*rest.RESTClient
	for _, gv := range groups {
		cfg.GroupVersion, cfg.APIPath = &gv, "/apis"
		cfg.ContentType, cfg.AcceptContentTypes = runtime.ContentTypeProtobuf, runtime.ContentTypeProtobuf+","+runtime.ContentTypeJSON
		switch gv.Group {
		case corev1.GroupName:
			cfg.APIPath = "/api"
		case model.ClusterPolicyGroup:
			cfg.ContentType, cfg.AcceptContentTypes = runtime.ContentTypeJSON, runtime.ContentTypeJSON
		}
		c, err := rest.RESTClientForConfigAndClient(cfg, httpClient)
		if err != nil {
			return nil, fmt.Errorf("set up a client for %s: %w", cfg.Host, err)
		}
		clients = append(clients, c)
	}
	return &client{core: clients[0], networking: clients[1], discovery: clients[2], clusterPolicy: clients[3:]}, nil
}

// resource is where the API server keeps one kind.
type resource struct {
	kind, plural string
	client       *rest.RESTClient
	// These narrow its lists.
	namespace, fieldSelector string
	metadataOnly             bool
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

// builtIn returns the resources that every cluster has.
func (c *client) builtIn() []resource {
	return []resource{
		{kind: model.KindNamespace, plural: "namespaces", client: c.core},
		{kind: model.KindNode, plural: "nodes", client: c.core},
		{kind: model.KindPod, plural: "pods", client: c.core},
		c.networkPolicies(),
	}
}

func (c *client) networkPolicies() resource {
	return resource{kind: model.KindNetworkPolicy, plural: "networkpolicies", client: c.networking}
}

func (r resource) get(opts metav1.ListOptions) *rest.Request {
	opts.FieldSelector = r.fieldSelector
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

// findClusterPolicies returns nil if the cluster has no such CRD. It asks for
// the objects themselves, since discovery can lag while an API server starts,
// and to take the CRD for absent would lift every cluster policy.
func (c *client) findClusterPolicies(ctx context.Context) (*resource, error) {
	for _, version := range c.clusterPolicy {
		r := resource{kind: model.KindClusterPolicy, plural: clusterPolicies, client: version}
		err := r.probe(ctx)
		switch {
		case err == nil:
			return &r, nil
		case apierrors.IsNotFound(err):
			continue
		case apierrors.IsForbidden(err):
			// Authorization comes first, so a kind that does not exist can be forbidden too.
			if maybe, _, err := c.discover(ctx); err == nil && !maybe {
				return nil, nil
			}
		}
		return nil, err
	}
	return nil, nil
}

func (r resource) probe(ctx context.Context) error {
	r.metadataOnly = true
	if err := r.get(metav1.ListOptions{Limit: 1}).Timeout(pageTimeout).Do(ctx).Error(); err != nil {
		return fmt.Errorf("list %s: %w", r.plural, err)
	}
	return nil
}

// discover says whether the cluster may have the CRD, and whether it has an
// older one. Discovery is cheap, and as a rule needs no rights.
func (c *client) discover(ctx context.Context) (maybe, legacy bool, err error) {
	var group metav1.APIGroup
	err = c.clusterPolicy[0].Get().AbsPath("/apis", model.ClusterPolicyGroup).Timeout(heartbeatTimeout).MaxRetries(0).Do(ctx).Into(&group)
	switch {
	case apierrors.IsNotFound(err):
		return false, false, nil
	case apierrors.IsForbidden(err):
		return true, false, nil
	}
	for _, v := range group.Versions {
		maybe, legacy = maybe || slices.Contains(model.ClusterPolicyVersions, v.Version), legacy || v.Version == legacyVersion
	}
	return maybe, legacy, err
}
