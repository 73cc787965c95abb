package manifest

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// workload is a Deployment, a Job or any other built-in kind that has a pod template.
type workload struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Template       corev1.PodTemplateSpec
		ManualSelector bool
		JobTemplate    batchv1.JobTemplateSpec
		Replicas       *int32
		Ordinals       appsv1.StatefulSetOrdinals
	}
}

// template holds the pods that stand for a workload, or a pod whose real name the files do not give.
type template struct {
	kind   string
	pods   []*model.Pod
	origin *model.Origin
}

func (p *parser) readWorkload(doc document, h header) error {
	id := p.identify(h)
	origin := doc.origin(h.Metadata.Annotations, templateAnnotations(doc))
	pods, err := convertWith(doc, id, decodeSubset[object[workloadSpec, ignored], workload], func(in *workload) ([]*model.Pod, field.ErrorList) {
		return fromWorkload(in, id, origin)
	})
	if err != nil || pods == nil {
		return err
	}
	if len(pods) == maxReplicas {
		p.skipIf(fmt.Errorf("any pods after the first %d", maxReplicas), doc, h)
	}
	p.templates = append(p.templates, template{id.Kind, pods, origin})
	if h.Metadata.Name == "" {
		return nil
	}
	// This only finds a second definition.
	return p.objects.add(id, model.Object{Pod: pods[0]}, "this file")
}

// templateAnnotations count as the workload's, since in a cluster only they reach its pods.
func templateAnnotations(doc document) map[string]string {
	type spec struct{ Template metav1.PartialObjectMetadata }
	var in struct {
		Spec struct {
			spec
			JobTemplate struct{ Spec spec }
		}
	}
	if bytes.Contains(doc.json, []byte(model.AnnotationMarker)) {
		_ = json.Unmarshal(doc.json, &in) // A value of the wrong type stays empty.
	}
	return model.OwnAnnotations(in.Spec.Template.Annotations, in.Spec.JobTemplate.Spec.Template.Annotations)
}

// fromWorkload returns a pod that stands for all of a workload's pods, or each pod of a StatefulSet.
func fromWorkload(in *workload, id model.ObjectID, origin *model.Origin) ([]*model.Pod, field.ErrorList) {
	// A Deployment or a Rollout stands for its ReplicaSets, and a CronJob for its Jobs.
	if owner := metav1.GetControllerOfNoCopy(in); owner != nil && (isWorkload(owner.Kind) || owner.Kind == "Rollout") {
		return nil, nil
	}
	spec, path := in.Spec.Template, field.NewPath("spec", "template")
	switch {
	case id.Kind == "CronJob":
		spec, path = in.Spec.JobTemplate.Spec.Template, field.NewPath("spec", "jobTemplate", "spec", "template")
	case id.Kind == "Job" && in.Name != "" && !in.Spec.ManualSelector:
		spec.Labels = labels.Merge(labels.Set{batchv1.JobNameLabel: in.Name, "job-name": in.Name}, spec.Labels)
	}
	pod, errs := fromTemplate(spec, id, origin, path)
	if id.Kind == "StatefulSet" {
		return statefulPods(pod, int(in.Spec.Ordinals.Start), int(ptr.Deref(in.Spec.Replicas, 1))), errs
	}
	return []*model.Pod{pod}, errs
}

func fromTemplate(spec corev1.PodTemplateSpec, id model.ObjectID, origin *model.Origin, path *field.Path) (*model.Pod, field.ErrorList) {
	origin.Ports = model.DeclaredPorts(&spec.Spec)
	pod := model.FromPod(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Labels: spec.Labels}, Spec: spec.Spec})
	pod.Key, pod.Workload, pod.Template = id.Key, id.Kind+"/"+id.Name, true
	errs := metavalidation.ValidateLabels(spec.Labels, path.Child("metadata", "labels"))
	return pod, append(errs, model.ValidatePodSpec(&spec.Spec, path.Child("spec"))...)
}

// maxReplicas bounds the memory that a few lines can ask for.
const maxReplicas = 1000

// statefulPods have labels of their own, which a policy or a Service can select. A set that is scaled to zero keeps its first.
func statefulPods(template *model.Pod, start, replicas int) (pods []*model.Pod) {
	for i := range min(max(replicas, 1), maxReplicas) {
		pod, index := *template, strconv.Itoa(start+i)
		pod.Name += "-" + index
		pod.Labels = pod.Labels.With(labels.Set{appsv1.StatefulSetPodNameLabel: pod.Name, appsv1.PodIndexLabel: index})
		pods = append(pods, &pod)
	}
	return pods
}

// addTemplates adds each template whose workload has no pod in u. The pod has
// the workload's name or, if that is taken, a name such as "web.cronjob".
func addTemplates(u model.Update, templates []template) {
	running := map[model.Key]bool{}
	for _, pod := range u.Pods {
		running[model.Key{Namespace: pod.Namespace, Name: pod.Workload}] = pod.Workload != ""
	}
	slices.SortStableFunc(templates, func(a, b template) int {
		return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.pods[0].Name, b.pods[0].Name))
	})
	for _, t := range templates {
		if running[model.Key{Namespace: t.pods[0].Namespace, Name: t.pods[0].Workload}] {
			continue
		}
		for _, pod := range t.pods {
			for u.Pods[pod.Key] != nil {
				pod.Name += "." + strings.ToLower(t.kind)
			}
			u.Pods[pod.Key], u.Origins[model.ObjectID{Kind: model.KindPod, Key: pod.Key}] = pod, t.origin
		}
	}
}
