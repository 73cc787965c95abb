package manifest

import (
	"cmp"
	"slices"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// workload is a Deployment, a Job or any other kind that has a pod template.
type workload struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Template       corev1.PodTemplateSpec
		ManualSelector bool
		JobTemplate    batchv1.JobTemplateSpec
	}
}

// fromWorkload returns a pod that stands for all of a workload's pods.
func fromWorkload(in *workload, id model.ObjectID) (model.Object, field.ErrorList) {
	// A Deployment stands for its ReplicaSets, and a CronJob for its Jobs.
	if owner := metav1.GetControllerOfNoCopy(in); owner != nil && isWorkload(owner.Kind) {
		return model.Object{}, nil
	}
	spec, path := in.Spec.Template, field.NewPath("spec", "template")
	switch {
	case id.Kind == "CronJob":
		spec, path = in.Spec.JobTemplate.Spec.Template, field.NewPath("spec", "jobTemplate", "spec", "template")
	case id.Kind == "Job" && in.Name != "" && !in.Spec.ManualSelector:
		spec.Labels = labels.Merge(labels.Set{batchv1.JobNameLabel: in.Name, "job-name": in.Name}, spec.Labels)
	}
	pod := model.FromPod(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Labels: spec.Labels}, Spec: spec.Spec})
	pod.Key, pod.Workload = id.Key, id.Kind+"/"+id.Name
	errs := metavalidation.ValidateLabels(spec.Labels, path.Child("metadata", "labels"))
	return model.Object{Pod: pod}, append(errs, model.ValidatePodSpec(&spec.Spec, path.Child("spec"))...)
}

// template is a pod whose real name the files do not give, and the kind that it comes from.
type template struct {
	kind string
	pod  *model.Pod
}

// addTemplates adds each template whose workload has no pod in u. The pod has
// the workload's name or, if that is taken, a name such as "web.cronjob".
func addTemplates(u model.Update, templates []template) {
	running := map[model.Key]bool{}
	for _, pod := range u.Pods {
		running[model.Key{Namespace: pod.Namespace, Name: pod.Workload}] = pod.Workload != ""
	}
	slices.SortStableFunc(templates, func(a, b template) int {
		return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.pod.Name, b.pod.Name))
	})
	for _, t := range templates {
		pod := *t.pod
		if running[model.Key{Namespace: pod.Namespace, Name: pod.Workload}] {
			continue
		}
		for u.Pods[pod.Key] != nil {
			pod.Name += "." + strings.ToLower(t.kind)
		}
		u.Pods[pod.Key] = &pod
	}
}
