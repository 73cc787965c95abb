package explain

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"unicode"

	adminv1 "github.com/latch-policy/latch/api/admin/v1"
	"github.com/latch-policy/latch/daemon/internal/model"
	"github.com/latch-policy/latch/daemon/internal/policy"
)

const servicePrefix = "service:"

// destination is what a sender dials: parties, a Service, or with neither, a name outside the cluster.
type destination struct {
	text    string
	parties []model.Party
	service *model.Service
	// host picks one pod of the Service, as in db-0.db.shop.svc.
	host string
	// names are what the sender looks up in DNS, and then its aliases.
	names []string
}

// addressed returns what has the destination's IP families, or nil if it may have any.
func (d destination) addressed(s *model.State) (parties []model.Party) {
	if d.service == nil {
		return d.parties
	}
	for _, addr := range d.service.ClusterIPs {
		parties = append(parties, model.Party{Addr: addr})
	}
	if parties != nil {
		return parties
	}
	for _, slice := range d.service.Slices {
		for _, e := range slice.Endpoints {
			parties = append(parties, model.Party{Addr: e.Addr})
		}
	}
	for _, pod := range s.Selected(d.service) {
		parties = append(parties, s.Parties(pod)...)
	}
	return parties
}

// isHostName wants a dot, and a letter in the last label, so that a mistyped address is no name.
func isHostName(text string) bool {
	name := strings.TrimSuffix(text, ".")
	last := name[strings.LastIndex(name, ".")+1:]
	return domainName.MatchString(text) && strings.Contains(text, ".") && strings.ContainsFunc(last, unicode.IsLetter)
}

func (q *Request) findDestination(text string, senders []model.Party) (err error) {
	q.to.text = text
	if key, ok := strings.CutPrefix(text, servicePrefix); ok {
		q.to.service, err = q.findService(key)
	} else if isHostName(text) {
		err = q.resolve(text, senders[0].Pod)
	} else {
		q.to.parties, err = q.find(text)
	}
	for err == nil && q.to.service != nil && q.to.service.ExternalName != "" {
		q.notef("Service %s is an alias for %s", q.to.service.Key, q.to.service.ExternalName)
		err = q.resolve(q.to.service.ExternalName, nil)
	}
	return err
}

func (q *Request) findService(text string) (*model.Service, error) {
	key, ok := parseKey(text)
	if !ok {
		return nil, fmt.Errorf("%q is not %sNAMESPACE/NAME", servicePrefix+text, servicePrefix)
	}
	if svc := q.state.Service(key); svc != nil {
		return svc, nil
	}
	return nil, q.serviceNotFound(key)
}

// serviceNotFound says how to supply a Service, if it may exist.
func (q *Request) serviceNotFound(key model.Key) error {
	err := fmt.Errorf("service %q %w", key.String(), ErrNotFound)
	switch {
	case q.state.AllServices:
		return err
	case q.state.Here != "":
		return fmt.Errorf("%w: %s", err, daemonLacksServices)
	}
	return fmt.Errorf("%w: add the output of `kubectl get service,endpointslice -n %s -o yaml` with -f, or ask with kubectl latch", err, key.Namespace)
}

const daemonLacksServices = "this daemon knows only the Services that policies name, so ask with kubectl latch, --kubeconfig or -f"

// resolve follows one DNS name. Only the search path of a client, which may be nil, completes
// POD.SERVICE and then [POD.]SERVICE.NAMESPACE.
func (q *Request) resolve(text string, client *model.Pod) (err error) {
	name, absolute := strings.CutSuffix(strings.ToLower(text), ".")
	searched := client != nil && !absolute
	if slices.Contains(q.to.names, name) {
		return fmt.Errorf("%s is an alias for itself", name)
	}
	q.to.service, q.to.host, q.to.names = nil, "", append(q.to.names, name)
	inCluster := strings.HasSuffix(name, ".svc") || strings.HasSuffix(name, ".cluster.local")
	host, key, qualified := splitServiceName(name)
	// These are the name's parts if it is POD.SERVICE.
	pod, sibling := "", model.Key{}
	if first, rest, _ := strings.Cut(name, "."); searched {
		pod, sibling = first, model.Key{Namespace: client.Namespace, Name: rest}
	}
	siblingService := q.state.Service(sibling)
	headless := siblingService != nil && siblingService.Headless
	switch {
	case headless && q.hasHost(siblingService, pod):
		q.to.service, q.to.host = siblingService, pod
	case qualified && inCluster, q.state.Service(key) != nil && (qualified || searched):
		q.to.host = host
		q.to.service, err = q.findService(key.String())
	case inCluster:
		err = errors.New("the only cluster names that can be followed are [POD.]SERVICE.NAMESPACE.svc")
	case headless:
		q.assumef("%s is taken to be outside the cluster, since Service %s has no pod %s", name, sibling, pod)
	case !searched || q.state.AllServices:
	case q.state.Members(key.Namespace).Count() > 0:
		q.assumef("%s is taken to be outside the cluster, since no Service %s is known", name, key)
	case host == "" && key.Name != "" && q.state.Pod(model.Key{Namespace: sibling.Namespace, Name: pod}) != nil:
		q.assumef("%s is taken to be outside the cluster, since no headless Service %s is known", name, sibling)
	}
	return err
}

// hasHost reports whether host names a backend of a Service, ready or not.
func (q *Request) hasHost(svc *model.Service, host string) bool {
	for _, slice := range svc.Slices {
		if slices.ContainsFunc(slice.Endpoints, func(e model.Endpoint) bool { return isHost(e, host) }) {
			return true
		}
	}
	return slices.ContainsFunc(q.state.Selected(svc), func(pod *model.Pod) bool {
		return pod.Name == host || slices.ContainsFunc(q.state.AddrsOf(pod), func(addr netip.Addr) bool { return isHost(model.Endpoint{Addr: addr}, host) })
	})
}

func splitServiceName(name string) (host string, key model.Key, qualified bool) {
	labels := strings.Split(name, ".")
	if i := slices.Index(labels, "svc"); i >= 2 {
		labels, qualified = labels[:i], true
	}
	switch len(labels) {
	case 2:
		return "", model.Key{Namespace: labels[1], Name: labels[0]}, qualified
	case 3:
		return labels[0], model.Key{Namespace: labels[2], Name: labels[1]}, qualified
	}
	return "", model.Key{}, false
}

// NeedsServices reports whether any Service can bear on a request.
func NeedsServices(req *adminv1.ExplainRequest) bool {
	_, toPod := parseKey(req.To)
	port, _ := policy.ParsePort(req.Port)
	// The pod may be on the host's network.
	return !toPod || strings.Contains(req.From+req.To, servicePrefix) || isNodePort(port.First)
}

// ServicesFor returns those of a cluster's Services that can bear on a request.
func ServicesFor(req *adminv1.ExplainRequest, all []*model.Service) []*model.Service {
	from, to := strings.TrimSpace(req.From), strings.TrimSpace(req.To)
	addr, _ := parseAddr(to)
	port, _ := policy.ParsePort(req.Port)
	namedBy := func(name string) model.Key {
		_, key, _ := splitServiceName(model.CanonicalName(name))
		return key
	}
	named := map[model.Key]bool{namedBy(to): true}
	for _, end := range []string{from, to} {
		if text, ok := strings.CutPrefix(end, servicePrefix); ok {
			key, _ := parseKey(text)
			named[key] = true
		}
	}
	for grown := true; grown; {
		before := len(named)
		for _, svc := range all {
			if named[svc.Key] && svc.ExternalName != "" {
				named[namedBy(svc.ExternalName)] = true
			}
		}
		grown = len(named) > before
	}
	return slices.DeleteFunc(slices.Clone(all), func(svc *model.Service) bool {
		// A node or a name may have a load balancer's address.
		onPort := slices.ContainsFunc(svc.Ports, func(p model.ServicePort) bool {
			return port.First != 0 && (p.NodePort == port.First || p.Port == port.First && svc.ExternalIPs != nil && !addr.IsValid())
		})
		// The name may be POD.SERVICE, from a sender in any namespace.
		asHost := svc.Headless && svc.Name == namedBy(to).Namespace
		return !named[svc.Key] && !asHost && !svc.HasAddr(addr) && !isResolver(svc) && !onPort
	})
}

// isNodePort goes by the API server's default range.
func isNodePort(port uint16) bool { return port >= 30000 && port <= 32767 }
