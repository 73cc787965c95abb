package cli

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/explain"
	"github.com/latch-policy/latch/daemon/internal/kube"
	"github.com/latch-policy/latch/daemon/internal/manifest"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/wire"
)

// modelSource is where a command finds the cluster: in files, behind a
// kubeconfig, or with neither, in a daemon.
type modelSource struct {
	app   *app
	files []string
	// namespace is for objects in files that name none.
	namespace string
	// wanted are the namespaces to read, beside the current one, if the user may not read all.
	wanted []string
	// sight is that of the last model that was loaded.
	sight *model.Sight
}

// modelFlags gives cmd the flags that choose a modelSource.
func (a *app) modelFlags(cmd *cobra.Command) *modelSource {
	m := a.liveModel()
	flags := cmd.Flags()
	flags.StringArrayVarP(&m.files, "filename", "f", nil, "read the cluster from this file or directory of manifests, or - for standard input; may be repeated")
	flags.StringVar(&m.namespace, "default-namespace", "default", "the namespace of objects in files that name none")
	_ = cmd.MarkFlagFilename("filename", "yaml", "yml", "json")
	if !a.plugin {
		flags.StringVar(&a.kube.kubeconfig, "kubeconfig", "", "read the cluster from the API server of this kubeconfig")
		flags.StringVar(&a.kube.context, "context", "", "read the cluster from this context of the kubeconfig")
	}
	return m
}

// liveModel is the modelSource of commands that have no such flags.
func (a *app) liveModel() *modelSource { return &modelSource{app: a} }

// live reports whether there are daemons behind the model, for a.daemons to reach.
func (m *modelSource) live() bool { return len(m.files) == 0 && !m.viaKubeconfig() }

func (m *modelSource) viaKubeconfig() bool {
	return !m.app.plugin && (m.app.kube.kubeconfig != "" || m.app.kube.context != "")
}

func (m *modelSource) fromAPIServer() bool {
	return len(m.files) == 0 && (m.app.plugin || m.viaKubeconfig())
}

// load returns the whole cluster. The plugin reads it from the API server,
// since that takes fewer rights than reaching a daemon does.
func (m *modelSource) load(ctx context.Context) (*model.State, error) {
	switch {
	case len(m.files) > 0 && m.viaKubeconfig():
		return nil, errors.New("read the cluster either from files or from a kubeconfig, not both")
	case len(m.files) > 0:
		update, err := m.read(m.files)
		if err != nil {
			return nil, err
		}
		state := model.NewState()
		state.Apply(update)
		return state, nil
	case m.viaKubeconfig() || m.app.plugin:
		return m.snapshot(ctx)
	default:
		return m.fromDaemon(ctx)
	}
}

// read reads manifests, in which workloads count as their pod templates.
func (m *modelSource) read(paths []string) (model.Update, error) {
	warn := func(message string) { m.app.errOut.linef("warning: %s", message) }
	return manifest.Load(paths, manifest.LoadOptions{Stdin: m.app.stdin, Namespace: m.namespace, Workloads: true, Warn: warn})
}

func (m *modelSource) snapshot(ctx context.Context) (*model.State, error) {
	config, err := m.app.kube.config()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, m.app.timeout)
	defer cancel()
	m.app.errOut.progressf("reading the cluster from %s", config.Host)
	defer m.app.errOut.progressf("")
	update, err := kube.Snapshot(ctx, config)
	if apierrors.IsForbidden(err) && !m.app.allNamespaces {
		return m.visible(ctx, config)
	}
	if err != nil {
		return nil, err
	}
	services, known, err := m.services(ctx, config, slices.Clone)
	if err != nil {
		return nil, err
	}
	state := model.NewState()
	state.AllServices = known
	state.Apply(update)
	state.Apply(services)
	return state, nil
}

// visible returns the part of the cluster that a tenant may read.
func (m *modelSource) visible(ctx context.Context, config *rest.Config) (*model.State, error) {
	current, err := m.currentNamespace()
	if err != nil {
		return nil, err
	}
	update, sight, err := kube.Visible(ctx, config, append(slices.Clone(m.wanted), current))
	if err != nil {
		return nil, err
	}
	state := model.NewState()
	state.Sight, m.sight = sight, sight
	state.Apply(update)
	return state, nil
}

// services only warns a user who may not list them, since most answers need none.
func (m *modelSource) services(ctx context.Context, config *rest.Config, wanted func([]*model.Service) []*model.Service) (u model.Update, known bool, err error) {
	u, err = kube.Services(ctx, config, wanted)
	if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) {
		m.app.errOut.linef("warning: left out the cluster's Services: %v", err)
		return model.Update{}, false, nil
	}
	return u, err == nil, err
}

// servicesFor reads the Services that a daemon needs for one request, or returns nil if it may not.
func (m *modelSource) servicesFor(ctx context.Context, req *adminv1.ExplainRequest) (*adminv1.ServiceList, error) {
	if !explain.NeedsServices(req) {
		return nil, nil
	}
	config, err := m.app.kube.config()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, m.app.timeout)
	defer cancel()
	found, known, err := m.services(ctx, config, func(all []*model.Service) []*model.Service { return explain.ServicesFor(req, all) })
	if !known {
		return nil, err
	}
	return &adminv1.ServiceList{Items: wire.Services(maps.Values(found.Services))}, nil
}

// destinations is podNames with the Services.
func (m *modelSource) destinations(ctx context.Context) (names []string) {
	state, err := m.load(ctx)
	if err != nil {
		return nil
	}
	for pod := range state.Pods() {
		names = append(names, pod.String())
	}
	for svc := range state.Services() {
		names = append(names, "service:"+svc.String())
	}
	return names
}

func (m *modelSource) fromDaemon(ctx context.Context) (*model.State, error) {
	daemons, err := m.app.daemons(ctx)
	if err != nil {
		return nil, err
	}
	resp, err := daemons[0].GetModel(ctx, &adminv1.GetModelRequest{})
	if err != nil {
		return nil, err
	}
	return wire.State(resp.Model)
}
