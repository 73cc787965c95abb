package compile

// A full map, or a long compile, would hold up every change on the node. So
// each namespace has a cap on rows and on work, and the node a budget of rows.

// cost is what something takes. A step is about one test of a label.
type cost struct{ rows, steps int }

func (a cost) plus(b cost) cost { return cost{a.rows + b.rows, a.steps + b.steps} }
func (a cost) negated() cost    { return cost{-a.rows, -a.steps} }

// work is the steps that it takes to add or remove something.
func (a cost) work() int { return max(a.steps, 0) + stepsPerWrite*max(a.rows, -a.rows) }

const (
	stepsPerRule  = 4 // and for each of its peers
	stepsPerMatch = 2
	stepsPerPort  = 16
	stepsPerWrite = 32
	costlySteps   = 1 << 19
	minStepsCap   = 1 << 23

	// Each use of a Service makes its rules anew.
	stepsPerServiceRule = 32
	// For a tenant's rule with domain names, and each of its ports. Their tables are made while other pods' DNS answers wait.
	stepsPerDomainPort = 512
)

// cluster is the account of the rule sets that have only cluster policies, which namespaces share.
const cluster = ""

// accounts say what each namespace's policies cost. They leave out the rows by
// identity, whose number other namespaces decide too.
type accounts struct {
	budget         int
	rows, peerRows int // on the node: all, and those by identity
	spent          map[string]cost
	over           map[string]bool // past its cap
}

func (a *accounts) capOf(account string) cost {
	steps := max(32*a.budget, minStepsCap)
	if account == cluster {
		return cost{a.budget, 4 * steps}
	}
	return cost{a.budget / 2, steps}
}

func (a *accounts) charge(account string, amount cost) {
	sum, limit := a.spent[account].plus(amount), a.capOf(account)
	if sum == (cost{}) {
		delete(a.spent, account)
	} else {
		a.spent[account] = sum
	}
	if sum.rows > limit.rows || sum.steps > limit.steps {
		a.over[account] = true
	} else {
		delete(a.over, account)
	}
}

// spend charges a rule set's account, unless no policy is left in it to replace.
func (c *Compiler) spend(set *ruleSet, amount cost) {
	set.cost = set.cost.plus(amount)
	c.count(amount)
	if set.replaceable {
		c.charge(set.account, amount)
	}
}

// count adds to the node's totals alone.
func (c *Compiler) count(amount cost) {
	c.rows += amount.rows
	c.work += amount.work()
}

// blocked reports whether work on a rule set must wait for its account to shrink.
func (a *accounts) blocked(set *ruleSet) bool { return set.replaceable && a.over[set.account] }

// Costly reports whether the last update did about 16,000 writes' worth of work or more.
func (c *Compiler) Costly() bool { return c.work > costlySteps }
