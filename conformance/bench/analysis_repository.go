package main

import (
	_ "embed" // for the templates
	"fmt"
	"io"
	"math/rand/v2"
	"path/filepath"
	"text/template"

	"github.com/latch-policy/latch/conformance/internal/lab"
	"github.com/latch-policy/latch/internal/must"
)

//go:embed analysis_manifests.tpl
var manifestText string

var manifestTemplates = template.Must(template.New("").Parse(manifestText))

// application is a Deployment with its Service and, if it is isolated, its policy.
type application struct {
	Namespace, Name, Team, Tier string
	Port                        int
	Callers, Callees            []*application
	// Admits and Reaches name one more rule of each direction, with a wider peer.
	Admits, Reaches string
	Partner         string
	Isolated        bool
}

// newApplications returns namespaces of 2 to 40 applications, and one that has a tenth of them.
func newApplications(count, oneIsolatedIn int) (namespaces [][]*application, all []*application) {
	random := rand.New(rand.NewPCG(1, 1))
	pick := func(words ...string) string { return words[random.IntN(len(words))] }
	for members := count / 10; len(all) < count; members = 2 + random.IntN(1+random.IntN(39)) {
		first, team := len(all), fmt.Sprint("team-", random.IntN(1+count/100))
		for range min(members, count-first) {
			all = append(all, &application{
				Namespace: fmt.Sprint("ns-", len(namespaces)), Name: fmt.Sprint("app-", len(all)), Team: team, Tier: pick("frontend", "backend", "backend", "data"),
				Port: 8000 + random.IntN(1+random.IntN(200)), Isolated: len(all)%oneIsolatedIn == 0, Partner: fmt.Sprint(random.IntN(250)),
				Admits: pick("", "", "", "", "namespace", "team", "tier", "cluster", "anywhere"), Reaches: pick("", "", "", "namespace", "internet", "partner", "anywhere"),
			})
		}
		namespaces = append(namespaces, all[first:])
	}
	for _, members := range namespaces {
		for _, caller := range members {
			for _, callee := range []*application{members[random.IntN(len(members))], members[random.IntN(len(members))], all[random.IntN(len(all))]} {
				caller.Callees, callee.Callers = append(caller.Callees, callee), append(callee.Callers, caller)
			}
		}
	}
	return namespaces, all
}

// writeRepository writes a YAML file for each namespace. It returns the questions for diff, lint and matrix.
func writeRepository(t lab.T, dir string, workloads, oneIsolatedIn int) [3]question {
	write := func(path, name string, data any) {
		writeFile(t, path, func(w io.Writer) { must.NoError(t, manifestTemplates.ExecuteTemplate(w, name, data)) })
	}
	namespaces, all := newApplications(workloads, oneIsolatedIn)
	manifests, proposal := filepath.Join(dir, "manifests"), filepath.Join(dir, "proposal.yaml")
	write(filepath.Join(manifests, "platform.yaml"), "platform", nil)
	for _, members := range namespaces {
		write(filepath.Join(manifests, members[0].Namespace+".yaml"), "namespace", members)
	}
	changed := *all[workloads/2]
	changed.Admits, changed.Reaches, changed.Port = "cluster", "anywhere", 7000
	write(proposal, "policy", &changed)
	return [3]question{
		{[]string{"diff", "-f", manifests, proposal}, 1, "7000/TCP"},
		{[]string{"lint", "-f", manifests}, 1, "dns-blocked"},
		{[]string{"matrix", "-f", manifests}, 0, "53/UDP"},
	}
}
